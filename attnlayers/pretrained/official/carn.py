"""The official layout of CARN."""

import math

import torch
from torch import Tensor

from ...models.network import RGB_MEAN, Network
from .layout import Layout, Rules, Settings, State, count


def _infer(state: State) -> Settings:
    dim, in_chans = state["entry.weight"].shape[:2]
    if "upsample.up.body.0.weight" in state:
        rounds = range(count(state, "upsample.up.body.{}.weight", step=3))
        scales = [math.prod(math.isqrt(len(state[f"upsample.up.body.{3 * n}.weight"]) // dim) for n in rounds)]
    else:
        scales = [scale for scale in (2, 3, 4, 8) if f"upsample.up{scale}.body.0.weight" in state] or [1]
    for key, expected in _mean_shifts(in_chans).items():
        if key in state and (state[key].shape != expected.shape or (state[key] - expected).abs().max() > 1e-3):
            raise ValueError(f"its {key} is not the official mean colour's, which is not supported")
    return {
        "scale": max(scales),
        "in_chans": in_chans,
        "dim": dim,
        "scales": scales,
        "depth": count(state, "c{}.body.0.weight", start=1),
        "efficient": "b1.b1.body.4.weight" in state,
        "groups": dim // state["b1.b1.body.0.weight"].shape[1],
        "shared": "b1.b2.body.0.weight" not in state,
        "local_cascade": True,
        "global_cascade": True,
    }


def _rules(settings: Settings) -> Rules:
    steps = range(settings["depth"])
    return [
        (r"^head\.", "entry."),
        (r"^tail\.", "exit."),
        (r"^body\.", ""),
        *((rf"units\.{step}\.", f"b{step + 1}.") for step in steps),
        *((rf"fusions\.{step}\.", f"c{step + 1}.body.0.") for step in steps),
        *((rf"conv{n + 1}\.", f"body.{2 * n}.") for n in range(3)),
        *((rf"^upsamplers\.x(\d+)\.{n}\.", rf"upsample.up\1.body.{3 * n}.") for n in range(4)),
        *([(r"^upsample\.up\d+", "upsample.up")] if len(settings["scales"]) == 1 else []),
    ]


def _mean_shifts(channels: int) -> dict[str, Tensor]:
    mean = torch.tensor(RGB_MEAN) if channels == 3 else torch.zeros(channels)
    identity = torch.eye(channels)[..., None, None]
    return {
        "sub_mean.shifter.weight": identity,
        "sub_mean.shifter.bias": -mean,
        "add_mean.shifter.weight": identity,
        "add_mean.shifter.bias": mean,
    }


def _extras(model: Network) -> dict[str, Tensor]:
    return _mean_shifts(model.in_chans)


CARN = Layout("CARN", marker="entry.weight", infer=_infer, rules=_rules, hidden=(), extras=_extras)
