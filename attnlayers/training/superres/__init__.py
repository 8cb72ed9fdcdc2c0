"""Training super-resolution networks on a set of images."""
