"""The tables under ``docs/results``."""

import re
from pathlib import Path

import torch

from attnlayers.ops.backends.native import library

RESULTS = Path(__file__).parents[1] / "docs" / "results"
PICTURES = RESULTS.with_name("pictures")


def hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo").read_text()
    name = "".join(re.findall(r"model name\s*: (.*)", info)[:1]) or "a CPU"
    extension = f" with {library.active.instruction_set.title}" if library.active else ", without native kernels"
    threads = "1 thread" if torch.get_num_threads() == 1 else f"{torch.get_num_threads()} threads"
    return f"{name}{extension}, {threads}"


def markdown_row(cells: list[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def markdown_table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(map(markdown_row, [header, ["---"] * len(header), *rows]))


def failure(error: Exception) -> str:
    """An error as a table's cell."""
    return f"failed: `{' '.join(repr(error).replace('`', '').replace('|', '/').split())[:300]}`"


def write_table(name: str, command: str, device: str, header: list[str], rows: list[list[str]], note: str = "") -> None:
    caption = f"`{command}` on {hardware(device)}, torch {torch.__version__}. {note}".strip()
    text = f"{caption}\n\n{markdown_table(header, rows)}\n"
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{name}.md").write_text(text, encoding="utf-8")
    print(text, flush=True)
