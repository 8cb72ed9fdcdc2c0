"""Networks assembled from the public layers. Import them from ``attnlayers``."""
