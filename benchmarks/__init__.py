"""Speed and memory. These are measurements, not tests: nothing here fails for being slow."""
