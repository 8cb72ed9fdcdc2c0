"""Every public layer, with its oracle and the settings to draw. A new layer joins the suite by one entry.

Its cost formula is the one in its docstring: see printed_cost.py.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

import attnlayers as al
from attnlayers.testing import check_layer

from ..reference import atd, carn, hat, lagan, mlaan, sliding


@dataclass
class Case:
    layer: type
    oracle: Callable
    drawn: dict = field(default_factory=dict)  # the values of each setting; the first ones must switch all parts on
    fixed: dict = field(default_factory=dict)  # settings that are part of the case's name
    growth: str = "linear"
    arguments: tuple = ("x",)
    widths: tuple = (64,)  # of the layer's own paper
    skip: tuple = ()

    def __str__(self):
        return "-".join([self.layer.__name__, *map(str, self.fixed.values())])

    def check(self, **changes):
        options = {
            "layer": self.layer,
            "oracle": self.oracle,
            "settings": self.settings(),
            "growth": self.growth,
            "skip": self.skip,
            "dims": [8, 16, 24],
            "inputs": None if self.arguments == ("x",) else self.inputs,
        }
        check_layer(**options | changes)

    def settings(self):
        return {name: [value] for name, value in self.fixed.items()} | self.drawn

    def build(self, dim, **settings):
        return self.layer(dim, **self.fixed, **settings)

    def small(self, dim=16, **others):
        return self.build(dim, **{key: values[0] for key, values in self.drawn.items()} | others)

    def inputs(self, batch, dim, height, width, num_tokens=64, **keywords):
        """The keywords may hold the layer's settings, beside those of a tensor."""
        factory = {name: value for name, value in keywords.items() if name not in self.settings()}
        made = {
            "x": torch.randn(batch, dim, height, width, **factory),
            "dictionary": torch.randn(batch, num_tokens, dim, **factory),
            "similarity": torch.rand(batch, height * width, num_tokens, **factory),
        }
        return [made[name] for name in self.arguments]

    def expected(self, layer, inputs, settings):
        return self.oracle(dict(layer.named_parameters()), *inputs, **self.fixed, **settings)

    def signature(self):
        return inspect.signature(self.layer).parameters


BOTH = [True, False]
MLP = {"mlp_ratio": [2, 0.5]}
AXIAL = {"num_heads": [4, 8], "window_size": [4, 1, 3, 8]}
SPLIT = AXIAL | {"num_heads": [4], "head_split": [None, (0, 0, 4), (2, 1, 1), (1, 3, 0)]}
WINDOW = {"num_heads": [2, 1, 4], "window_size": [4, 1, 3, 5, 16], "shift": BOTH}
RECTANGLES = WINDOW | {"window_size": [4, 1, 3, (2, 5), (5, 1), 16]}
DILATED = {"dilation": [1, 2], "qkv_bias": BOTH}
OVERLAP = {"num_heads": [2, 1], "window_size": [4, 5], "overlap_ratio": [0.5, 0.0, 1.7]}
CAB = {"compress_ratio": [3, 24], "squeeze_factor": [None, 2], "use_gate": BOTH}
HAB = MLP | CAB | {"shift": BOTH, "cab_weight": [0.5, 0.01], "use_cab": BOTH, "drop_path": [0.0, 0.5]}
TOKENS = {"num_tokens": [64, 5]}
TDCA = TOKENS | {"reduced_dim": [8, 3]}
CATEGORIES = {"num_heads": [2, 1], "category_size": [8, 1, 5, 128]}
ATD = TDCA | {"mlp_ratio": [1, 2], "kernel_size": [3, 7], "use_tdca": BOTH, "use_adr": BOTH, "use_acmsa": BOTH}
ATD_BLOCK = ATD | {"depth": [2, 1], "num_heads": [2, 1], "window_size": [4, 5], "shift": BOTH, "category_size": [8, 5]}
CASCADE = {"unit": [al.ResidualBlock, al.EfficientResidualBlock], "depth": [3, 1], "shared": BOTH, "cascade": BOTH}
HAT_WIDTHS, ATD_WIDTHS = (144, 180), (48, 210)

CASES = [
    Case(al.ShiftConv, mlaan.shift_conv, {"out_dim": [None, 7]}, skip=("shape",)),  # out_dim changes the shape
    Case(al.FEM, mlaan.fem, MLP),
    Case(al.EAA, mlaan.eaa, {"num_heads": [2, 1, 4]}),
    Case(al.MLAW, mlaan.mlaw, SPLIT, {"kernel": "softmax"}, growth="axial"),
    Case(al.MLAW, mlaan.mlaw, AXIAL, {"kernel": "additive"}),
    Case(al.MLAAB, mlaan.mlaab, AXIAL | MLP, {"kernel": "softmax"}, growth="axial"),
    Case(al.MLAAB, mlaan.mlaab, SPLIT | MLP, {"kernel": "additive"}),
    Case(al.MLAAB, mlaan.mlaab, MLP, {"kernel": "none"}),
    Case(al.WindowAttention, hat.window_attention, RECTANGLES | DILATED, widths=HAT_WIDTHS),
    Case(al.SlidingAttention, sliding.sliding_attention, {"num_heads": [2, 1], "window_size": [3, 7]} | DILATED),
    Case(
        al.TransposedAttention, sliding.transposed_attention, {"num_heads": [2, 1], "depthwise": BOTH, "qkv_bias": BOTH}
    ),
    Case(al.OCA, hat.oca, OVERLAP, widths=HAT_WIDTHS),
    Case(al.CAB, hat.cab, CAB, widths=HAT_WIDTHS),
    Case(al.HAB, hat.hab, WINDOW | HAB, widths=HAT_WIDTHS),
    Case(al.OCAB, hat.ocab, OVERLAP | MLP, widths=HAT_WIDTHS),
    Case(al.RHAG, hat.rhag, OVERLAP | HAB | {"depth": [2, 1], "use_ocab": BOTH}, widths=HAT_WIDTHS),
    Case(al.TDCA, atd.tdca, TDCA, arguments=("x", "dictionary"), widths=ATD_WIDTHS),
    Case(al.ADR, atd.adr, TOKENS, arguments=("dictionary", "similarity", "x"), widths=ATD_WIDTHS),
    Case(al.ACMSA, atd.acmsa, CATEGORIES, arguments=("x", "similarity"), widths=ATD_WIDTHS),
    Case(al.ATDLayer, atd.atd_layer, CATEGORIES | WINDOW | ATD, arguments=("x", "dictionary"), widths=ATD_WIDTHS),
    Case(al.ATDBlock, atd.atd_block, ATD_BLOCK, widths=ATD_WIDTHS),
    Case(al.ResidualBlock, carn.residual_block),
    Case(al.EfficientResidualBlock, carn.efficient_residual_block, {"groups": [4, 1, 8]}),
    Case(al.CascadingBlock, carn.cascade, CASCADE),
    Case(al.LinearAttention, lagan.linear_attention, {"num_heads": [2, 1], "num_slots": [5, 1, 64]}),
    Case(
        al.SelfAttention, lagan.self_attention, {"num_heads": [2, 1], "simplified": [False, True]}, growth="quadratic"
    ),
]
BY_NAME = {str(case): case for case in CASES}
