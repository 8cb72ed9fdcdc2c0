from ..training.restoration.conftest import images, untrained_timm  # noqa: F401
