"""`fuse`, and the fused twin of each block. All tuning for speed above the operations lives here."""
