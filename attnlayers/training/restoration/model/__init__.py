"""The model of a run: where it starts, how it is called, and how it is made fast."""
