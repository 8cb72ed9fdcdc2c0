"""`fuse`, and the fused form of each block. All tuning for speed above the operations lives here."""
