import os
from pathlib import Path

import pytest
from hypothesis import settings

from attnlayers.cli import collect_garbage_less_often

collect_garbage_less_often()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=12)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """The folder of third-party images and weights that CONTRIBUTING.md describes."""
    if not os.environ.get("ATTNLAYERS_TEST_DATA"):
        pytest.skip("ATTNLAYERS_TEST_DATA is not set; `make test-data` fetches the files")
    return Path(os.environ["ATTNLAYERS_TEST_DATA"]).resolve()
