"""Image files, resizing and upscaling."""
