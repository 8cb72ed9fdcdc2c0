from ..training.superres.conftest import images, untrained_timm  # noqa: F401
