"""Trying a property on many draws, and shrinking the one that fails."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import cycle
from tempfile import TemporaryDirectory
from typing import Any

import hypothesis
import torch
from hypothesis import strategies as st
from hypothesis.configuration import set_hypothesis_home_dir, storage_directory
from hypothesis.errors import NoSuchExample

from ..randomness import keeping_generators
from .subject import Draw, Subject, Unmet

Size = tuple[int, int]

_EXAMPLES_TO_FIND_AGAIN = 100


class Broken(Exception):
    """A point fails for this draw."""

    def __init__(self, reason: str, draw: Draw) -> None:
        super().__init__(reason)
        self.draw = draw


class Sizes:
    """The heights and widths of a property: some that are always tried, and limits for the drawn ones."""

    def __init__(self, always: Sequence[Size], longer: int = 0, shorter: int = 0) -> None:
        self.always = always
        self.drawn: st.SearchStrategy[Size] = st.just(always[0])
        if longer:
            long, short = st.integers(1, longer), st.integers(1, shorter)
            self.drawn = st.tuples(long, short) | st.tuples(short, long)


ANY_SIZE = Sizes([(11, 18), (19, 7), (6, 35), (17, 17)], longer=40, shorter=13)  # past two windows of 16
SMALL = Sizes([(9, 6)], longer=9, shorter=6)


@contextmanager
def blamed(draw: Draw, hint: str = "") -> Iterator[None]:
    """Turn any error inside the block into `Broken`. The hint is for an error that is not a failed expectation."""
    try:
        yield
    except Broken:
        raise
    except Exception as error:
        if isinstance(error, Unmet):
            raise Broken(f"{error}.", draw) from error.__cause__
        raise Broken(f"it raises {summary(error)}\n{hint}".strip(), draw) from error


def summary(error: Exception) -> str:
    """The error's class and its first line."""
    return ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])


def for_all(
    subject: Subject,
    holds: Callable[[Draw], None],
    sizes: Sizes = ANY_SIZE,
    *,
    examples: int = 5,
    batches: Sequence[int] = (1, 2),
    thorough: bool = False,
    hint: str = "",
) -> None:
    """Raise `Broken` for the smallest draw for which ``holds`` raises.

    A few random draws could miss a value, so every value of every setting, every width and each size of
    ``sizes.always`` is tried first: each value on its own, if ``thorough``. Hypothesis then draws ``examples``
    combinations.
    """
    outcomes: dict[str, Broken | None] = {}

    def outcome(draw: Draw) -> Broken | None:
        key = repr(draw)
        if key not in outcomes:
            try:
                with blamed(draw, hint):
                    holds(draw)
                outcomes[key] = None
            except Broken as broken:
                outcomes[key] = broken
        return outcomes[key]

    broken = next(filter(None, map(outcome, _covering(subject, sizes, batches, thorough))), None)
    # Hypothesis shrinks only what it has drawn itself, so it gets more tries to find a known failure again.
    options = hypothesis.settings(
        max_examples=_EXAMPLES_TO_FIND_AGAIN if broken else examples,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        verbosity=hypothesis.Verbosity.quiet,
        database=None,
        deadline=None,
    )
    with suppress(NoSuchExample):
        draws = _draws(subject, sizes, batches)
        broken = outcome(hypothesis.find(draws, lambda d: bool(outcome(d)), settings=options, random=random.Random(0)))
    if broken:
        raise broken


def _covering(subject: Subject, sizes: Sizes, batches: Sequence[int], thorough: bool) -> Iterator[Draw]:
    variations = subject.variations(numbers_together=not thorough)
    count = max(len(variations), len(subject.dims), len(sizes.always))
    rows = zip(range(count), cycle(variations), cycle(subject.dims), cycle(batches[::-1]), cycle(sizes.always))
    for _, settings, dim, batch, size in rows:
        yield subject.sized(Draw(dim, settings, batch), *size)


def _draws(subject: Subject, sizes: Sizes, batches: Sequence[int]) -> st.SearchStrategy[Draw]:
    names = list(subject.settings)
    values = st.tuples(*map(st.sampled_from, subject.settings.values()))
    settings = values.map(lambda drawn: dict(zip(names, drawn, strict=True)))
    unsized = st.builds(Draw, st.sampled_from(subject.dims), settings, st.sampled_from(batches))
    return st.builds(lambda size, draw: subject.sized(draw, *size), sizes.drawn, unsized)


@contextmanager
def isolated() -> Iterator[None]:
    """Run with gradients on, and leave the random number generators and the working folder as they were."""
    storage: Any = storage_directory(intent_to_write=False)
    with TemporaryDirectory() as folder, keeping_generators(), torch.inference_mode(False), torch.enable_grad():
        set_hypothesis_home_dir(folder)  # even without a database, it keeps a cache in ./.hypothesis
        try:
            yield
        finally:
            set_hypothesis_home_dir(getattr(storage, "path", storage))  # older releases return the path itself
