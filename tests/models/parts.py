"""Parts for the slots, as users write them. Each starts at a value of its own, and has no ``reset_parameters``."""

import torch
from torch import nn

import attnlayers as al

START = 1 / 32


@al.register_layer("test-mixer")
class Mixer(nn.Module):
    """Its names are those that the stock parts initialise, and it takes no device or dtype."""

    def __init__(self, dim, window_size=3, shift=False):
        super().__init__()
        self.given = (window_size, shift)
        self.proj, self.reduce = nn.Conv2d(dim, dim, 1), nn.Conv2d(dim, dim, 3, padding=1, groups=dim)
        self.register_buffer("factor", torch.tensor(-0.5 if shift else 0.5), persistent=False)
        self.largest = torch.arange(window_size).max().item()  # which the meta device cannot do
        for parameter in self.parameters():
            nn.init.constant_(parameter, START)

    def forward(self, x):
        return self.factor * (x + self.reduce(self.proj(x).tanh()))


@al.register_layer("test-bend")
class Bend(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 1, 1, bias=False)
        nn.init.constant_(self.conv.weight, START)

    def forward(self, x):
        return x.tanh() + x * self.conv.weight.squeeze()


PARTS = {"attn_layer": Mixer, "norm_layer": Mixer, "act_layer": Bend, "mlp_layer": Mixer}
NAMES = {slot: "test-bend" if kind is Bend else "test-mixer" for slot, kind in PARTS.items()}
SLOTS_OF = {
    **{name: list(PARTS) for name in ("mlaan-x2", "hat-x2", "swinir-x2", "atd-light-x2")},
    "carn-x2": ["act_layer"],
    "carn-m-x2": ["act_layer"],
    "lagan": ["attn_layer", "norm_layer", "act_layer"],
}
