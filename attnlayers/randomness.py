"""The random number generators that a user's code may use: PyTorch's, Python's and NumPy's."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_all(seed: int) -> None:
    """Seed the generators of the CPU. ``torch.manual_seed`` would also seed each GPU's."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


@contextmanager
def keeping_generators(devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """Undo all seeding and drawing inside the block, on the CPU and on these devices."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(list(devices)):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
