"""Test, time and train on a GPU, and write the results to one Markdown file: ``make gpu-report``.

Each part is a process with a time limit, so a part that fails or hangs does not stop the others. With
``--device cpu``, every part runs at a tiny size. Needs Linux.
"""

import argparse
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil
import skimage.data
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import attnlayers as al

from .gpu_speed import contenders
from .report import hardware, markdown_table

ROOT = Path(__file__).parents[1]
MINUTES = 9
FIRST_PHASE_SECONDS = 125  # for the tests, while other processes fill the compiler's cache
SPEED_SECONDS = 80
PATTERNS_SECONDS = 30
RESERVE_SECONDS = 20  # for starting, and for writing the report
PHOTOS = ("astronaut", "coffee", "chelsea", "rocket")
LOG_LINES = 40


class Training(NamedTuple):
    title: str
    recipe: str
    seconds: int  # its limit, which includes start-up
    settings: str
    tiny_settings: str  # for the rehearsal on the CPU


_TINY = "steps=2 data.batch=2 data.patch=8 settings.dim=16"
TRAININGS = [
    Training("MLAAN", "mlaan/x4", 95, "minutes=1 data.degradation=real", f"{_TINY} data.degradation=real"),
    Training("HAT", "hat/x2", 100, "minutes=1 data.batch=8", f"{_TINY} settings.depths=[2]"),
    Training("The GAN", "lagan/paper", 75, "steps=500", "steps=2 settings.dim=4"),
    Training("MLAAN, with CUDA graphs", "mlaan/x4", 45, "minutes=0.2 data.degradation=real compile=cuda-graphs", _TINY),
    Training("MLAAN, in fp16", "mlaan/x4", 30, "steps=200 compile=false precision=fp16", f"{_TINY} precision=fp16"),
]


class Outcome(NamedTuple):
    status: str  # "passed", or what went wrong
    out: str
    log: str
    seconds: float


def run_part(arguments: list[object], deadline: float, **environment: str) -> Outcome:
    """Run ``python ARGUMENTS``. At the deadline, stop it together with the processes that it has started."""
    began = time.monotonic()
    if began >= deadline:
        return Outcome("not run: no time was left", "", "", 0)
    with tempfile.TemporaryFile("w+", errors="replace") as out, tempfile.TemporaryFile("w+", errors="replace") as log:
        command = [sys.executable, *map(str, arguments)]
        variables = os.environ | environment | {"PYTHONUNBUFFERED": "1"}
        process = subprocess.Popen(command, stdout=out, stderr=log, cwd=ROOT, env=variables, start_new_session=True)
        try:
            code = process.wait(deadline - began)
            status = "passed" if code == 0 else f"failed with exit status {code}"
        except subprocess.TimeoutExpired:
            status = "stopped at its time limit"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        out.seek(0)
        log.seek(0)
        return Outcome(status, out.read(), log.read(), time.monotonic() - began)


class Report:
    """The file is rewritten after each part, so that an interrupted run leaves what it has measured."""

    def __init__(self, path: Path, device: str, scratch: Path) -> None:
        self.path, self.device, self.scratch = path, device, scratch
        self.outcomes: dict[str, Outcome] = {}
        self.sections: list[str] = []

    def add(self, title: str, outcome: Outcome, table: str, log: str) -> None:
        print(f"{title}: {outcome.status}, in {outcome.seconds:.0f} s", file=sys.stderr, flush=True)
        self.outcomes[title] = outcome
        shown = "".join(f"    {line}\n" for line in log.splitlines()[-LOG_LINES:])
        self.sections += [f"## {title}", *filter(None, [table.strip(), shown.rstrip()])]
        versions = f"attnlayers {al.__version__}, torch {torch.__version__}, Python {platform.python_version()}"
        rows = [[name, each.status, f"{each.seconds:.0f}"] for name, each in self.outcomes.items()]
        summary = markdown_table(["Part", "Result", "Seconds"], rows)
        kind = "GPU report" if self.device == "cuda" else "Rehearsal of the GPU report, at tiny sizes"
        text = "\n\n".join([f"# {kind}", f"{hardware(self.device)}; {versions}.", summary, *self.sections])
        self.path.write_text(self._without_private_paths(text) + "\n", encoding="utf-8")

    def _without_private_paths(self, text: str) -> str:
        for folder, name in ((self.scratch, "SCRATCH"), (sys.prefix, "PYTHON"), (ROOT, "."), (Path.home(), "~")):
            text = re.sub(re.escape(str(folder)) + r"(?=/|\b)", name, text)
        return text


def train_command(training: Training, device: str, scratch: Path, out: Path, *more: str) -> list[object]:
    data = scratch / "gan.png" if training.recipe.startswith("lagan/") else scratch / "photos"
    settings = (training.settings if device == "cuda" else training.tiny_settings).split()
    if more:
        settings = [each for each in settings if not each.startswith("minutes=")]
    options = ["--data", data, "--out", out, "--device", device, *(f"--set={each}" for each in [*settings, *more])]
    return ["-m", "attnlayers", "train", training.recipe, *options]


def training_table(out: Path) -> str:
    """Summarise a run's curves. The first point is left out of the medians, since it includes starting up."""
    board = EventAccumulator(str(out / "tensorboard"))
    if not (out / "tensorboard").exists() or "train/loss" not in (tags := board.Reload().Tags()["scalars"]):
        return ""
    losses = board.Scalars("train/loss")
    cells = {"Steps": f"{losses[-1].step}", "First and last loss": f"{losses[0].value:.4f}, {losses[-1].value:.4f}"}
    for title, tag, style in [
        ("Steps a second", "train/steps_per_second", ",.1f"),
        ("Patches a second", "train/patches_per_second", ",.0f"),
        ("Waiting for data", "train/waiting_for_data", ".1%"),
    ]:
        if tag in tags and len(points := board.Scalars(tag)) > 1:
            cells[title] = format(median(point.value for point in points[1:]), style)
    return markdown_table(list(cells), [list(cells.values())])


def test_and_warm_up(device: str, scratch: Path, deadline: float) -> Outcome:
    """Run the GPU tests, and return their outcome. Meanwhile, compile what the later parts will time."""
    slots = max(1, min((os.cpu_count() or 1) // 2, psutil.virtual_memory().available // (8 * 10**9)))
    tests = ["-m", "pytest", "tests/gpu", "-q", "--tb=line", "--disable-warnings", "-p", "no:cacheprovider"]
    warm_ups: list[list[object]] = []
    if device == "cuda":
        tests += ["--numprocesses", str(slots)]
        for index, training in enumerate(TRAININGS):
            if not training.recipe.startswith("lagan/") and "compile=false" not in training.settings:
                warm_ups.append(train_command(training, device, scratch, scratch / f"warm-up-{index}", "steps=1"))
        indices = [index for index, contender in enumerate(contenders(device)) if contender.compiler]
        warm_ups += [["-m", "benchmarks.gpu_speed", "--device", device, "--only", index] for index in indices]
    with ThreadPoolExecutor(slots) as pool:
        for arguments in warm_ups:
            pool.submit(run_part, arguments, deadline, TORCHINDUCTOR_COMPILE_THREADS="2")
        return run_part(tests, deadline, ATTNLAYERS_TEST_GPU=device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--minutes", type=float, default=MINUTES, help="raise this for a slower GPU than an H100")
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    options = parser.parse_args()
    device, stretch = options.device, options.minutes / MINUTES
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("error: PyTorch finds no CUDA device; `make gpu-report DEVICE=cpu` rehearses without one")
    end = time.monotonic() + 60 * options.minutes - RESERVE_SECONDS

    def deadline(seconds: float) -> float:
        return min(time.monotonic() + seconds * stretch, end)

    with tempfile.TemporaryDirectory() as folder:
        report = Report(options.output, device, scratch := Path(folder))
        (scratch / "photos").mkdir()
        Image.fromarray(skimage.data.astronaut()).save(scratch / "gan.png")
        for name in PHOTOS:
            photo = Image.fromarray(getattr(skimage.data, name)())
            (photo if device == "cuda" else photo.crop((160, 60, 224, 124))).save(scratch / f"photos/{name}.png")

        tests = test_and_warm_up(device, scratch, deadline(FIRST_PHASE_SECONDS))
        report.add("Tests", tests, "", tests.out + tests.log)
        for title, seconds in (("Speed", SPEED_SECONDS), ("Patterns", PATTERNS_SECONDS)):
            timed = run_part(["-m", f"benchmarks.gpu_{title.lower()}", "--device", device], deadline(seconds))
            report.add(title, timed, timed.out, "" if timed.status == "passed" else timed.log)
        for index, training in enumerate(TRAININGS):
            out = scratch / f"run-{index}"
            outcome = run_part(train_command(training, device, scratch, out), deadline(training.seconds))
            report.add(f"Training: {training.title}", outcome, training_table(out), outcome.log)
    print(f"Wrote {options.output}", file=sys.stderr)
    sys.exit(0 if all(outcome.status == "passed" for outcome in report.outcomes.values()) else 1)


if __name__ == "__main__":
    main()
