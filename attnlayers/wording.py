"""Phrases that messages share."""


def counted(number: int, noun: str) -> str:
    """The number with its noun, as in "1 image" and "2 images". The noun's plural must end in a plain s."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
