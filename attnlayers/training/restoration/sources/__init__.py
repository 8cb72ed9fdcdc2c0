"""Where batches and validation images come from: a folder of images, or a user's Dataset."""
