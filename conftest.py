import os

import pytest
import torch

os.environ["ATTNLAYERS_DEVICE"] = "cpu"  # results are exact there alone; tests/gpu names its device itself

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported, so it comes before any test


@pytest.fixture(autouse=True)
def _seeded():
    """For the doctests too, which is why this file is at the root."""
    torch.manual_seed(0)
