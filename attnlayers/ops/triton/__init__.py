"""The Triton backend of neighbourhood attention. It is imported only when it is chosen."""
