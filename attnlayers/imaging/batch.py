"""One run of the upscale command, over a file or a folder: its checks, its progress and its summary."""

import hashlib
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..terminal import console, plain, progress_bar
from .files import is_jpeg, open_header
from .folders import Ledger, Plan, plan_folder
from .photo import Size, comparison_path, upscale_photo
from .upscaler import Upscaler
from .writing import format_of

_FAULTS = (ValueError, OSError, MemoryError)  # of one file; anything else stops the run


class Choice(NamedTuple):
    """A model as the user named it, and how to run it."""

    name: str
    upscaler: Upscaler


class Job(NamedTuple):
    choice: Choice
    settings: str
    pixels: int
    dtype: np.dtype


class Batch:
    def __init__(
        self,
        source: Path,
        target: Path,
        file_format: str | None,
        size: Size,
        *,
        overwrite: bool,
        compare: bool,
    ) -> None:
        self.size, self.overwrite, self.compare = size, overwrite, compare
        self.folder = target if source.is_dir() else None
        self.console = console()
        self.failures: list[str] = []
        if self.folder is not None:
            self.plan = plan_folder(source, target, f".{file_format or 'png'}")
        else:
            if target.is_dir():
                raise ValueError(f"{target}: is a folder; name the output file, such as {target / source.stem}.png")
            if format_of(target) != format_of(Path(f"x.{file_format}") if file_format else target):
                raise ValueError(f"{target}: its name contradicts --format {file_format}")
            self.plan = Plan({source: target}, [], [])
        self.failures += map(str, self.plan.unreadable)
        self.inputs = {_identity(path) for path in self.plan.outputs if path.exists()}

    def say(self, text: str) -> None:
        self.console.print(plain(text))

    def run(self, usual: Choice, for_jpeg: Choice) -> bool:
        """Upscale what is not finished, and return whether all went well."""
        ledger = None if self.folder is None else Ledger(self.folder)
        pending, finished = self._pending(ledger, usual, for_jpeg)
        for name, upscaler in {job.choice.name: job.choice.upscaler for job in pending.values()}.items():
            precisions = {upscaler.precision_for(job.dtype) for job in pending.values() if job.choice.name == name}
            why = ", for JPEG input" * (name != usual.name)
            self.say(f"{name} on {upscaler.device} in {' and '.join(sorted(precisions))}{why}")
        self._summarise(self._upscale(pending, ledger) if pending else 0, finished)
        return not self.failures

    def _pending(self, ledger: Ledger | None, usual: Choice, for_jpeg: Choice) -> tuple[dict[Path, Job], int]:
        pending, finished = {}, 0
        hashes = {name: self._settings(upscaler) for name, upscaler in dict([usual, for_jpeg]).items()}
        for source, output in self.plan.outputs.items():
            outputs = [output, comparison_path(output)] if self.compare else [output]
            try:
                image = open_header(source)
                choice = for_jpeg if is_jpeg(image) else usual
                settings = hashes[choice.name]
                unfinished = [path for path in outputs if not (ledger and ledger.is_finished(settings, source, path))]
                if not unfinished:
                    finished += 1
                    continue
                for path in unfinished:
                    self._check_free(path)
                dtype = np.dtype("u1" if image.format == "uchar" else "u2")
                pending[source] = Job(choice, settings, image.width * image.height, dtype)
            except _FAULTS as error:
                self._fail(source, error)
        return pending, finished

    def _check_free(self, path: Path) -> None:
        if not path.exists():
            return
        if _identity(path) in self.inputs:
            raise ValueError(f"{path}: is an input, and is never overwritten")
        if not self.overwrite:
            other = "" if self.folder is None else " and was not made from this input with these settings"
            raise FileExistsError(f"{path}: exists{other}; pass --overwrite to replace it")

    def _upscale(self, pending: dict[Path, Job], ledger: Ledger | None) -> int:
        written = done = 0
        with progress_bar(self.console) as bar:
            task = bar.add_task("", total=sum(job.pixels for job in pending.values()))

            def advance(before: int, pixels: int, fraction: float) -> None:
                bar.update(task, completed=before + pixels * fraction)

            for number, (source, job) in enumerate(pending.items(), 1):
                bar.update(task, completed=done, description=f"{number}/{len(pending)} {plain(source.name)}")
                try:
                    upscale_photo(
                        job.choice.upscaler,
                        source,
                        self.plan.outputs[source],
                        self.size,
                        compare=self.compare,
                        advance=partial(advance, done, job.pixels),
                        before_replacing=None if ledger is None else partial(ledger.add, job.settings, source),
                    )
                    written += 1
                except _FAULTS as error:
                    self._fail(source, error)
                done += job.pixels
        return written

    def _fail(self, source: Path, error: Exception) -> None:
        named = any(str(path) in str(error) for path in (source, self.plan.outputs[source]))
        self.failures.append(str(error) if named else f"{source}: {error}")

    def _summarise(self, written: int, finished: int) -> None:
        if self.folder is not None:
            if ignored := self.plan.ignored:
                names = ", ".join(map(str, ignored[:5])) + (", ..." if ignored[5:] else "")
                self.say(
                    f"Left out {len(ignored)} that are other runs' results or not PNG, JPEG, WebP or TIFF: {names}"
                )
            self.say(f"{self.folder}: {written} written, {finished} skipped as finished, {len(self.failures)} failed")
        elif written:
            (output,) = self.plan.outputs.values()
            self.say(f"Wrote {output}" + (f" and {comparison_path(output)} (bicubic on the left)" * self.compare))
        for failure in self.failures:
            self.say(f"error: {failure}")

    def _settings(self, upscaler: Upscaler) -> str:
        """A hash of what the user chose that decides a result. The weights count, not the model's name."""
        model = upscaler.model
        chosen = (
            sorted(model.settings.items()),
            self.size,
            upscaler.tile,
            upscaler.ensemble,
            upscaler.precision,
        )
        digest = hashlib.sha256(repr(chosen).encode())
        for tensor in model.state_dict().values():
            digest.update(tensor.numpy(force=True).tobytes())
        return digest.hexdigest()


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
