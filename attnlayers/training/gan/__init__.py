"""Training the single-image GAN, a stage at a time."""
