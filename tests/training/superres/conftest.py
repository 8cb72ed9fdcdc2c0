import pytest
from skimage import data as samples

from ...helpers import write


@pytest.fixture
def images(tmp_path):
    for index, top in enumerate((40, 120, 200)):
        write(tmp_path / f"images/{index}.png", samples.astronaut()[top : top + 64, 170:250])
    return tmp_path / "images"
