import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded():
    """For the doctests too, which is why this file is at the root."""
    torch.manual_seed(0)
