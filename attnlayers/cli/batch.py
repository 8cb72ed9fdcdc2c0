"""One run of the upscale command: its checks, its progress and its summary."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Literal, NamedTuple

from ..devices import CPU, free_memory
from ..imaging.bands import header_for
from ..imaging.files import FORMAT_NAMES
from ..imaging.reading import Header
from ..imaging.upscaling.file_to_file import Output, Size, Unsaved, enlarge_file
from ..imaging.upscaling.runner import Upscaler
from ..models.base import fingerprint
from ..storage import remove_abandoned_partials
from ..terminal import console, plain, progress_bar
from .destinations import Ledger, Plan, comparison_path

_FAULTS = (ValueError, OSError, MemoryError)  # of one file; anything else stops the run
_LOCATION = "the location, which --keep-location keeps"
_NAMED_AT_MOST = 5
_OVERLAP_SHARE = 0.25  # of the free memory, which an image may hold while the next is enlarged


class Options(NamedTuple):
    size: Size
    overwrite: bool
    compare: bool
    keep_location: bool
    range: float | None
    channels: int  # of every model that the run may choose
    compile: bool | None


class Choice(NamedTuple):
    """A model as the user named it, and how to run it."""

    name: str
    upscaler: Upscaler


class Job(NamedTuple):
    choice: Choice
    header: Header
    outputs: list[Output]  # the result, and perhaps the comparison


@dataclass
class Outcome:
    """What became of one input, as ``--json`` shows it."""

    input: str
    output: str
    status: Literal["written", "skipped", "failed"] = "failed"
    model: str | None = None
    width: int | None = None
    height: int | None = None
    left_out: list[str] = field(default_factory=list)
    error: str | None = None


class UpscaleRun:
    def __init__(self, plan: Plan, options: Options, quiet: bool) -> None:
        self.plan, self.options, self.quiet = plan, options, quiet
        self.console = console()
        self.ledger = None if plan.folder is None else Ledger(plan.folder)
        self.outcomes = {source: Outcome(str(source), str(output)) for source, output in plan.outputs.items()}
        self.settings: dict[str, str] = {}  # a hash for each model
        self.saving: Future | None = None  # the last image that was handed to the encoder's thread

    def warn(self, text: str) -> None:
        self.console.print(plain(text))

    def say(self, text: str) -> None:
        if not self.quiet:
            self.warn(text)

    def run(self, choose: Callable[[Header], Choice]) -> bool:
        """Upscale what is not finished, and return whether all went well."""
        for folder in {output.parent for output in self.plan.outputs.values()}:
            remove_abandoned_partials(folder)
        jobs = {source: job for source in self.plan.outputs if (job := self._job(source, choose))}
        with ExitStack() as stack:
            for choice in dict.fromkeys(job.choice for job in jobs.values()):
                upscaler, headers = choice.upscaler, [job.header for job in jobs.values() if job.choice == choice]
                precisions = sorted({upscaler.precision_for(header.dtype) for header in headers})
                self.say(f"{choice.name} on {upscaler.device} in {' and '.join(precisions)}")
                stack.enter_context(upscaler.compiled_for(headers, self.options.compile, self.say))
            self._upscale_all(jobs)
        self._summarise()
        return not self._errors()

    def _upscale_all(self, jobs: dict[Path, Job]) -> None:
        with progress_bar(console(quiet=True) if self.quiet else self.console) as bar, ThreadPoolExecutor(1) as encoder:
            task, done = bar.add_task("", total=sum(job.header.nbytes for job in jobs.values())), 0

            def advance(before: int, share: int, fraction: float) -> None:
                bar.update(task, completed=before + share * fraction)

            for number, (source, job) in enumerate(jobs.items(), 1):
                bar.update(task, completed=done, description=f"{number}/{len(jobs)} {plain(source.name)}")
                self._upscale(source, job, partial(advance, done, job.header.nbytes), encoder)
                done += job.header.nbytes
            if self.saving is not None:
                self.saving.result()

    def as_json(self) -> str:
        files = [asdict(outcome) for outcome in self.outcomes.values()]
        return json.dumps(
            {"files": files, "ignored": list(map(str, self.plan.ignored)), "errors": self._errors()}, indent=2
        )

    def _job(self, source: Path, choose: Callable[[Header], Choice]) -> Job | None:
        """Return the work for one input, or None if it is finished already or fails its checks."""
        outcome, path = self.outcomes[source], self.plan.outputs[source]
        try:
            header = header_for(source, self.options.channels)._replace(fields=None)  # which would keep the file open
            choice = choose(header)
            result = self.options.size.of(header, choice.upscaler.model.scale)
            outcome.model, outcome.width, outcome.height = choice.name, result.width, result.height
            paths = [path, comparison_path(path)] if self.options.compare else [path]
            finished = [bool(self.ledger and self.ledger.is_finished(self._settings(choice), source, p)) for p in paths]
            if all(finished):
                outcome.status = "skipped"
                return None
            return Job(
                choice, header, [self._output(source, choice, *each) for each in zip(paths, finished, strict=True)]
            )
        except _FAULTS as error:
            self._fail(source, error)
            return None

    def _output(self, source: Path, choice: Choice, path: Path, is_ours: bool) -> Output:
        replace = self.options.overwrite or is_ours
        if path.exists() and _identity(path) in self._inputs:
            raise ValueError(f"{path}: is an input, and is never overwritten")
        if path.exists() and not replace:
            other = "" if self.ledger is None else " and was not made from this input with these settings"
            raise FileExistsError(f"{path}: exists{other}; pass --overwrite to replace it")
        if self.ledger is None:
            return Output(path, replace)
        return Output(path, replace, partial(self.ledger.add, self._settings(choice), source))

    @cached_property
    def _inputs(self) -> set[tuple[int, int]]:
        return {_identity(path) for path in self.plan.outputs if path.exists()}

    def _upscale(self, source: Path, job: Job, advance: Callable[[float], object], encoder: Executor) -> None:
        """Enlarge one image. With a GPU, the ``encoder`` saves it while the next one is enlarged."""
        upscaler, comparison = job.choice.upscaler, job.outputs[1] if self.options.compare else None
        with self._recording_failure(source):
            unsaved = enlarge_file(
                upscaler,
                source,
                job.outputs[0],
                self.options.size,
                comparison=comparison,
                keep_location=self.options.keep_location,
                range=self.options.range,
                advance=advance,
            )
            has_room_for_two = upscaler.memory is None and unsaved.host_bytes < _OVERLAP_SHARE * free_memory(CPU)
            if upscaler.on_gpu:
                earlier, self.saving = self.saving, encoder.submit(self._save, source, unsaved)
                if earlier is not None:
                    earlier.result()
                if not has_room_for_two:
                    self.saving.result()
            else:
                self._save(source, unsaved)

    def _save(self, source: Path, unsaved: Unsaved) -> None:
        with self._recording_failure(source):
            dropped = unsaved.save()
            self.outcomes[source].status = "written"
            self.outcomes[source].left_out = [_LOCATION, *dropped.others] if dropped.location else dropped.others

    @contextmanager
    def _recording_failure(self, source: Path) -> Iterator[None]:
        try:
            yield
        except _FAULTS as error:
            self._fail(source, error)

    def _fail(self, source: Path, error: Exception) -> None:
        is_named = any(str(path) in str(error) for path in (source, self.plan.outputs[source]))
        self.outcomes[source].error = str(error) if is_named else f"{source}: {error}"

    def _errors(self) -> list[str]:
        return [*map(str, self.plan.unreadable), *(each.error for each in self.outcomes.values() if each.error)]

    def _summarise(self) -> None:
        lacking = defaultdict(list)
        for outcome in self.outcomes.values():
            for what in dict.fromkeys(outcome.left_out):
                lacking[what].append(outcome.output)
        for what, outputs in lacking.items():
            self.warn(f"Left out of {_some(outputs)}: {what}")
        statuses = [outcome.status for outcome in self.outcomes.values()]
        if ignored := self.plan.ignored:
            self.warn(
                f"Left out {len(ignored)} that are other runs' results or none of {FORMAT_NAMES}: {_some(ignored)}"
            )
        if self.plan.folder is not None:
            counts = f"{statuses.count('written')} written, {statuses.count('skipped')} skipped as finished"
            self.say(f"{self.plan.folder}: {counts}, {len(self._errors())} failed")
        elif statuses == ["written"]:
            (output,) = self.plan.outputs.values()
            comparison = f" and {comparison_path(output)} (bicubic on the left)" if self.options.compare else ""
            self.say(f"Wrote {output}{comparison}")
        for error in self._errors():
            self.warn(f"error: {error}")

    def _settings(self, choice: Choice) -> str:
        """A hash of what the user chose that decides a result. The weights count, not the model's name."""
        if choice.name not in self.settings:
            upscaler = choice.upscaler
            kept = {"location": self.options.keep_location, "hidden colour": upscaler.keep_hidden_colour}
            chosen = (self.options.size, upscaler.tile, upscaler.ensemble, upscaler.precision)
            others = [*(name for name in kept if kept[name]), *filter(None, [self.options.range])]
            self.settings[choice.name] = fingerprint(upscaler.model, *chosen, *others)
        return self.settings[choice.name]


def _some(paths: list) -> str:
    more = f" and {len(paths) - _NAMED_AT_MOST} more" if len(paths) > _NAMED_AT_MOST else ""
    return ", ".join(map(str, paths[:_NAMED_AT_MOST])) + more


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
