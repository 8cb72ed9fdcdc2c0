"""Every public layer, with its oracle and its cost formula. A new layer joins the contract by one entry."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from hypothesis import strategies as st

import attnlayers as al

from ..reference import atd, carn, hat, lagan, mlaan

ENTRIES = 64  # the default size of a dictionary


@dataclass
class Case:
    layer: type
    oracle: Callable
    cost: Callable  # multiply-adds at (height, width, channels), with default settings and whole windows
    drawn: dict = field(default_factory=dict)  # the values to draw for each setting
    fixed: dict = field(default_factory=dict)
    arguments: tuple = ("x",)
    widths: tuple = (64,)  # of the layer's own paper

    def __str__(self):
        return "-".join([self.layer.__name__, *map(str, self.fixed.values())])

    def settings(self):
        return st.fixed_dictionaries({key: st.sampled_from(values) for key, values in self.drawn.items()})

    def build(self, dim, **settings):
        return self.layer(dim, **self.fixed, **settings)

    def small(self, dim=16, **others):
        return self.build(dim, **{key: values[0] for key, values in self.drawn.items()} | others)

    def inputs(self, batch, dim, height, width, **factory):
        made = {
            "x": torch.randn(batch, dim, height, width, **factory),
            "dictionary": torch.randn(batch, ENTRIES, dim, **factory),
            "similarity": torch.rand(batch, height * width, ENTRIES, **factory),
        }
        return [made[name] for name in self.arguments]

    def expected(self, layer, inputs, settings):
        """The oracle's result. It reads widths, and which parts exist, from the parameters."""
        known = {key: value for key, value in (self.fixed | settings).items() if key not in _IN_PARAMETERS}
        return self.oracle(dict(layer.named_parameters()), *inputs, **known)

    def signature(self):
        return inspect.signature(self.layer).parameters


_IN_PARAMETERS = {"out_dim", "mlp_ratio", "compress_ratio", "use_gate", "use_cab", "use_ocab", "kernel_size"}
_IN_PARAMETERS |= {"reduced_dim", "use_tdca", "use_adr", "use_acmsa", "groups", "shared", "cascade", "num_slots"}


def _fem(h, w, c):
    return 4 * h * w * c**2


def _additive(h, w, c):
    return 3 * h * w * c**2 + h * w * c * (c // 8)  # 8 heads


def _mlaw(h, w, c):
    return 4 * h * w * c**2 + h * w * c * (h // 2 + w // 2 + 8**2)


def _attention(keys):
    return lambda h, w, c: 4 * h * w * c**2 + 2 * h * w * c * keys


def _cab(h, w, c):
    return 18 * h * w * c * (c // 3) + 2 * c * max(c // 30, 6)


def _tdca(h, w, c):
    return h * w * (c * 8 + ENTRIES * 8 + ENTRIES * c) + ENTRIES * c * (8 + c)


def _adr(h, w, c):
    return h * w * ENTRIES * c


def _memory(h, w, c):
    return 2 * h * w * c * 64


def _all_pairs(h, w, c):
    return _attention(h * w)(h, w, c) - h * w * c**2


def _squares(count):
    return lambda h, w, c: count * h * w * c**2


def _total(*costs):
    return lambda *size: sum(cost(*size) for cost in costs)


def _conv_ffn(h, w, c):
    return h * w * c * (2 * c + 7**2)


_hab = _total(_attention(16**2), _cab, _squares(4))
_ocab = _total(_attention(24**2), _squares(4))
_last_atd_layer = _total(_attention(16**2), _attention(128), _squares(-3), _tdca, _conv_ffn)
_atd_layer = _total(_last_atd_layer, _adr)

BOTH = [True, False]
AXIAL = {"num_heads": [4], "window_size": [4, 1, 3, 8], "head_split": [None, (0, 0, 4), (2, 1, 1), (1, 3, 0)]}
WINDOW = {"num_heads": [2, 1, 4], "window_size": [4, 1, 3, 5, 16]}
OVERLAP = {"num_heads": [2, 1], "window_size": [4, 5], "overlap_ratio": [0.5, 0.0, 1.7]}
ATD = WINDOW | {"category_size": [8, 1, 5, 128], "kernel_size": [3, 7], "use_adr": BOTH, "use_acmsa": BOTH}
HAT_WIDTHS, ATD_WIDTHS = (144, 180), (48, 210)

CASES = [
    Case(al.ShiftConv, mlaan.shift_conv, _squares(1), {"out_dim": [None, 7]}),
    Case(al.FEM, mlaan.fem, _fem, {"mlp_ratio": [2, 0.5]}),
    Case(al.EAA, mlaan.eaa, _additive, {"num_heads": [2, 1, 4]}),
    Case(al.MLAW, mlaan.mlaw, _mlaw, AXIAL, {"kernel": "softmax"}),
    Case(al.MLAW, mlaan.mlaw, _additive, AXIAL, {"kernel": "additive"}),
    Case(al.MLAAB, mlaan.mlaab, _total(_fem, _mlaw), AXIAL, {"kernel": "softmax"}),
    Case(al.MLAAB, mlaan.mlaab, _total(_fem, _additive), AXIAL, {"kernel": "additive"}),
    Case(al.MLAAB, mlaan.mlaab, _fem, {}, {"kernel": "none"}),
    Case(al.WindowAttention, hat.window_attention, _attention(16**2), WINDOW | {"shift": BOTH}, widths=HAT_WIDTHS),
    Case(al.OCA, hat.oca, _attention(24**2), OVERLAP, widths=HAT_WIDTHS),
    Case(al.CAB, hat.cab, _cab, {"compress_ratio": [3, 24], "use_gate": BOTH}, widths=HAT_WIDTHS),
    Case(
        al.HAB, hat.hab, _hab, WINDOW | {"shift": BOTH, "cab_weight": [0.5, 0.01], "use_cab": BOTH}, widths=HAT_WIDTHS
    ),
    Case(al.OCAB, hat.ocab, _ocab, OVERLAP, widths=HAT_WIDTHS),
    Case(
        al.RHAG,
        hat.rhag,
        _total(*[_hab] * 6, _ocab, _squares(9)),
        OVERLAP | {"depth": [2, 1], "use_ocab": BOTH},
        widths=HAT_WIDTHS,
    ),
    Case(al.TDCA, atd.tdca, _tdca, {"reduced_dim": [8, 3]}, arguments=("x", "dictionary"), widths=ATD_WIDTHS),
    Case(al.ADR, atd.adr, _adr, arguments=("dictionary", "similarity", "x"), widths=ATD_WIDTHS),
    Case(
        al.ACMSA,
        atd.acmsa,
        _attention(128),
        {"num_heads": [2, 1], "category_size": [8, 1, 5, 128]},
        arguments=("x", "similarity"),
        widths=ATD_WIDTHS,
    ),
    Case(
        al.ATDLayer, atd.atd_layer, _atd_layer, ATD | {"shift": BOTH}, arguments=("x", "dictionary"), widths=ATD_WIDTHS
    ),
    Case(
        al.ATDBlock,
        atd.atd_block,
        _total(*[_atd_layer] * 5, _last_atd_layer, _squares(9)),
        ATD | {"depth": [2, 1], "use_tdca": BOTH},
        widths=ATD_WIDTHS,
    ),
    Case(al.ResidualBlock, carn.residual_block, _squares(18)),
    Case(al.EfficientResidualBlock, carn.residual_block, _squares(18 / 4 + 1), {"groups": [4, 1, 8]}),
    Case(al.CascadingBlock, carn.cascade, _squares(3 * 18 + 9), {"depth": [3, 1], "shared": BOTH, "cascade": BOTH}),
    Case(al.LinearAttention, lagan.linear_attention, _memory, {"num_heads": [2, 1], "num_slots": [5, 1, 64]}),
    Case(al.SelfAttention, lagan.self_attention, _all_pairs, {"num_heads": [2, 1], "simplified": [False, True]}),
]
BY_NAME = {str(case): case for case in CASES}
