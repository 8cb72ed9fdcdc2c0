"""Fails unless the installed attnlayers has every library of kernels for its platform, and the best one runs right."""

import platform
from importlib.resources import files

import torch

import attnlayers as al
from attnlayers.ops.backends.native.library import INSTRUCTION_SETS

# The build leaves out what its compiler cannot target, and this processor would miss only what it can run.
is_arm = platform.machine().lower() in ("aarch64", "arm64")
built = {path.name.partition(".")[0] for path in files("attnlayers.ops.backends.native").iterdir()}
missing = [name for name in INSTRUCTION_SETS if (name == "neon") == is_arm and f"kernels-{name}" not in built]
if missing:
    raise SystemExit(f"error: this installation lacks the kernels for {', '.join(missing)}")

net, image = al.from_pretrained("mlaan-x4"), torch.rand(3, 40, 50)
with torch.no_grad():
    expected = net(image[None])[0].clamp(0, 1)
with al.attention_backend("native"):  # this raises if the kernels are missing
    torch.testing.assert_close(al.upscale(net, image), expected, rtol=0, atol=1e-4)
