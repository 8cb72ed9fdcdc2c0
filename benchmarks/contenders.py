"""One thing to time, living in a process of its own so that its peak memory is its alone."""

import re
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from torch import Tensor, nn

import attnlayers as al
from attnlayers.models.image_model import ImageModel
from attnlayers.pretrained.official import export_official

REAL_ESRGAN = "realesr-general-x4v3"
SIDES = {
    "plain": "ours, plain",
    "fused": "ours, fused",
    "sdpa": "ours, on SDPA",
    "triton": "ours, on Triton",
    "spandrel": "spandrel",
}


@dataclass(frozen=True)
class Contender:
    subject: str  # a variant's name, or REAL_ESRGAN
    side: str = "fused"  # one of SIDES
    size: int = 256
    batch: int = 1
    training: bool = False
    bf16: bool = False
    compiler: str | None = None  # a backend of torch.compile
    depths: tuple[int, ...] | None = None  # to cut a transformer down
    channels_last: bool = False  # the weights and the input; our networks see to their layout themselves
    repeats: int = 1  # the runs that are timed together

    def how(self) -> str:
        words = [SIDES[self.side], "bf16" if self.bf16 else "float32"]
        if self.channels_last:
            words.append("channels-last")
        return ", ".join([*words, "compiled"] if self.compiler else words)

    def work(self) -> str:
        return f"{'training step' if self.training else 'inference'}, {self.batch}x{self.size}x{self.size}"

    def build(self, device: str) -> tuple[nn.Module, Tensor]:
        torch.manual_seed(0)
        if self.subject == REAL_ESRGAN:  # with random weights, which take as long as the trained ones
            from spandrel.architectures.Compact import Compact

            module = Compact(num_feat=64, num_conv=32, upscale=4).to(device)
        else:
            settings = {"depths": self.depths} if self.depths else {}
            module = al.create_model(self.subject, **settings, device=device)
        return module, torch.rand(self.batch, 3, self.size, self.size, device=device)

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
            for _ in range(contender.repeats):
                step()
        except torch.OutOfMemoryError:
            pipe.send(None)
            continue
        if device == "cuda":
            torch.cuda.synchronize()
        pipe.send(((time.perf_counter() - began) / contender.repeats, peak()))


def prepare(contender: Contender, device: str) -> Callable[[], None]:
    module, x = contender.build(device)
    if contender.side == "spandrel" and isinstance(module, ImageModel):
        module = _peer(module).to(device)
    if contender.channels_last:
        module, x = (each.to(memory_format=torch.channels_last) for each in (module, x))
    module.train(contender.training)
    for part in module.modules():  # or the compiler would give up on most of spandrel's blocks, whose rates differ
        if hasattr(part, "drop_prob"):
            part.drop_prob = 0.0
    forward = al.fuse(module) if contender.side == "fused" else module
    if contender.compiler:  # block by block on both sides: whole networks take many minutes to compile
        blocks = [
            m for m in module.modules() if re.fullmatch("MLAAB|HAB|OCAB|ATD(Transformer)?Layer", type(m).__name__)
        ]
        assert blocks or contender.subject == REAL_ESRGAN, "found no blocks to compile"
        for block in blocks or [module]:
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
