import pytest
import timm
import torch
from skimage import data as samples

from ...helpers import write


@pytest.fixture(autouse=True)
def _undrawn(request, monkeypatch):
    """Rendering a run's two pictures takes longer than a tiny run. Tests that look at them ask for `drawn`."""
    if "drawn" not in request.fixturenames:
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, path, format: path.write_bytes(b""))


@pytest.fixture
def drawn():
    """Draw the pictures."""


@pytest.fixture
def images(tmp_path):
    for index, top in enumerate((40, 120, 200)):
        write(tmp_path / f"images/{index}.png", samples.astronaut()[top : top + 64, 170:250])
    return tmp_path / "images"


@pytest.fixture
def untrained_timm(monkeypatch):
    """Timm's models with seeded random weights, so that nothing is downloaded."""
    create = timm.create_model

    def untrained(name, pretrained, **options):
        torch.manual_seed(0)
        return create(name, **options)

    monkeypatch.setattr(timm, "create_model", untrained)
