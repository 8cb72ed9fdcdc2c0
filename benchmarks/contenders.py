"""One thing to time, living in a process of its own so that its peak memory is its alone."""

import re
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from torch import Tensor, nn

import attnlayers as al
from attnlayers.models.network import Network
from attnlayers.pretrained.official import export_official

LAYERS = {"MLAW": 64, "HAB": 180, "OCAB": 180}
REAL_ESRGAN = "realesr-general-x4v3"
SIDES = {
    "plain": "ours, plain",
    "fused": "ours, fused",
    "upscale": "`al.upscale`",
    "sdpa": "ours, on SDPA",
    "triton": "ours, on Triton",
    "spandrel": "spandrel",
    "oracle": "the test oracle",
}


@dataclass(frozen=True)
class Contender:
    subject: str  # a variant's name, one of LAYERS, or REAL_ESRGAN
    side: str = "fused"  # one of SIDES
    size: int = 256
    batch: int = 1
    training: bool = False
    bf16: bool = False
    compiler: str | None = None  # a backend of torch.compile
    depths: tuple[int, ...] | None = None  # to cut a transformer down

    def how(self) -> str:
        words = [SIDES[self.side], "bf16" if self.bf16 else "float32"]
        return ", ".join([*words, "compiled"] if self.compiler else words)

    def work(self) -> str:
        return f"{'training step' if self.training else 'inference'}, {self.batch}x{self.size}x{self.size}"

    def build(self, device: str) -> tuple[nn.Module, Tensor]:
        torch.manual_seed(0)
        if self.subject in LAYERS:
            channels = LAYERS[self.subject]
            module = getattr(al, self.subject)(channels, device=device)
        elif self.subject == REAL_ESRGAN:  # with random weights, which take as long as the trained ones
            from spandrel.architectures.Compact import Compact

            channels, module = 3, Compact(num_feat=64, num_conv=32, upscale=4).to(device)
        else:
            settings = {"depths": self.depths} if self.depths else {}
            channels, module = 3, al.create_model(self.subject, **settings, device=device)
        return module, torch.rand(self.batch, channels, self.size, self.size, device=device)

    def flops(self) -> int:
        """Counted on the plain network. A training step is three forward passes."""
        module, x = self.build("meta")
        return 2 * al.count_cost(module, x.shape).multiply_adds * (3 if self.training else 1)


def serve(contender: Contender, device: str, pipe: Connection) -> None:
    """Answer each request with one run's seconds and the peak bytes so far above the idle process."""
    warnings.simplefilter("ignore")
    step = prepare(contender, device)
    peak = watch_memory(device)
    pipe.send("ready")
    while pipe.recv():
        began = time.perf_counter()
        try:
            step()
        except torch.OutOfMemoryError:
            pipe.send(None)
            continue
        if device == "cuda":
            torch.cuda.synchronize()
        pipe.send((time.perf_counter() - began, peak()))


def prepare(contender: Contender, device: str) -> Callable[[], None]:
    module, x = contender.build(device)
    if contender.side == "spandrel" and isinstance(module, Network):
        module = _peer(module).to(device)
    module.train(contender.training)
    for part in module.modules():  # or the compiler would give up on most of spandrel's blocks, whose rates differ
        if hasattr(part, "drop_prob"):
            part.drop_prob = 0.0
    forward: Callable[[Tensor], Tensor] = module
    if contender.side == "oracle":
        forward = _oracle(contender.subject, module)
    elif contender.side == "fused":
        forward = al.fuse(module)
    elif contender.side == "upscale":
        forward = partial(al.upscale, module, precision="bf16" if contender.bf16 else "float32")
    if contender.compiler:  # block by block on both sides: whole networks take many minutes to compile
        blocks = [
            m for m in module.modules() if re.fullmatch("MLAAB|HAB|OCAB|ATD(Transformer)?Layer", type(m).__name__)
        ]
        assert blocks, "found no blocks to compile"
        for block in blocks:
            block.compile(dynamic=False, backend=contender.compiler)
    optimizer = torch.optim.Adam(module.parameters(), 1e-5, fused=True) if contender.training else None

    def step() -> None:
        with (
            torch.set_grad_enabled(contender.training),
            torch.autocast(device, torch.bfloat16, enabled=contender.bf16),
            al.attention_backend(contender.side) if contender.side in ("sdpa", "triton") else nullcontext(),
        ):
            y = forward(x)
        if optimizer is not None:
            y.float().abs().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    return step


def _peer(model: nn.Module) -> nn.Module:
    import spandrel

    with tempfile.TemporaryDirectory() as folder:
        export_official(model, Path(folder) / "model.pth")
        return spandrel.ModelLoader().load_from_file(Path(folder) / "model.pth").model


def _oracle(subject: str, module: nn.Module) -> Callable[[Tensor], Tensor]:
    from tests.reference import carn, hat, mlaan

    p = dict(module.named_parameters())
    axial, window = {"window_size": 8, "num_heads": 8}, {"window_size": 16, "num_heads": 6}
    return {
        "mlaan-x4": lambda x: mlaan.mlaan(p, x, 4, depth=24, kernel="additive", **axial),
        "carn-x4": lambda x: carn.carn(p, x, 4),
        "carn-m-x4": lambda x: carn.carn(p, x, 4),
        "MLAW": lambda x: mlaan.mlaw(p, x, kernel="softmax", **axial),
        "HAB": lambda x: hat.hab(p, x, shift=False, **window),
        "OCAB": lambda x: hat.ocab(p, x, overlap_ratio=0.5, **window),
    }[subject]


def watch_memory(device: str) -> Callable[[], int]:
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        idle = torch.cuda.memory_allocated()
        return lambda: torch.cuda.max_memory_allocated() - idle
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    idle = _status("VmRSS")
    return lambda: _status("VmHWM") - idle


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])
