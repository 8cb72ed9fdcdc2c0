"""The ways to compute the operations. `ops.seam` chooses among them."""
