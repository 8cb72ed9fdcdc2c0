"""Drop-in layers, one file a paper idea. Import them from ``attnlayers``."""
