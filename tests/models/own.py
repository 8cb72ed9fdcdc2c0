"""Networks as users write them."""

import torch
import torch.nn.functional as F
from torch import nn

import attnlayers as al


@al.register_model("test-net", variants={"test-net": {}, "test-net-wide": {"width": 12}})
class Net(nn.Module):
    """It has what ours lack: batch statistics, tied weights, a buffer that is not saved, and unusual arguments."""

    def __init__(self, factor=2, width=8, kernel=(3, 3), activation=nn.GELU, **attention):
        super().__init__()
        assert isinstance(kernel, tuple)
        self.head = nn.Sequential(nn.Conv2d(3, width, kernel, padding="same"), nn.BatchNorm2d(width), activation())
        self.blocks = nn.Sequential(*[al.MLAAB(width, **attention)] * 2)
        self.tail = nn.Sequential(nn.Conv2d(width, 3 * factor**2, 1), nn.PixelShuffle(factor))
        self.register_buffer("grey", torch.tensor(0.5), persistent=False)

    def forward(self, image):
        return self.tail(self.blocks(self.head(image - self.grey))) / 10 + self.grey


@al.register_model
class Narrow(al.MLAAN):
    def __init__(self, width=8):
        super().__init__(scale=2, dim=width, depth=1)


class UNet(nn.Module):
    """Not registered, grey, and for sides that are multiples of 4 alone."""

    def __init__(self):
        super().__init__()
        self.down, self.middle, self.up = nn.Conv2d(1, 8, 4, 4), al.EAA(8), nn.ConvTranspose2d(8, 1, 12, 12)

    def forward(self, image):
        return self.up(self.middle(self.down(image))) / 10 + F.interpolate(image, scale_factor=3.0)
