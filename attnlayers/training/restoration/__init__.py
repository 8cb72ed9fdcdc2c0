"""Training an image-to-image network: one loop over a source of batches, a model, losses and an optimiser."""
