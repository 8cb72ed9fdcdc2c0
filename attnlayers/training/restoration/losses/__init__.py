"""The losses that a recipe can name, and their weighted sum with a user's own."""
