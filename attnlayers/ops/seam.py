"""The seam between the operations and their backends: which backend takes a call."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from torch import Tensor

from ..checks import check_choice
from .backends import native, triton
from .tracing import is_recording

# Each backend, and why this installation cannot use it at all, if it cannot.
BACKENDS: dict[str, Callable[[], str | None]] = {
    "native": native.unavailable,
    "triton": triton.unavailable,
    "sdpa": lambda: None,
    "eager": lambda: None,
    "reference": lambda: None,
}

_forced: str | None = None
_observed: "list[Call] | None" = None


class BackendError(RuntimeError, ValueError):
    """A forced backend cannot run. That is the user's choice, so the command line prints it as one line."""


class Backend(NamedTuple):
    """One way to compute an operation. Both functions take the operation's arguments."""

    name: str
    compute: Callable[..., Tensor]
    obstacle: Callable[..., str | None] = lambda *arguments: None  # why it cannot take this call, if it cannot
    automatic: bool = True  # if not, it runs only when it is forced


class Call(NamedTuple):
    backends: Sequence[Backend]  # each operation has its own list, so this identifies it
    arguments: tuple[Any, ...]


def choose(backends: Sequence[Backend], x: Tensor, *arguments: Any) -> Backend:
    """The backend for one call of an operation. ``backends`` go from the best to the reference."""
    if _observed is not None:
        _observed.append(Call(backends, (x, *arguments)))
    if is_recording():
        return backends[-1]
    for backend in backends:
        if backend.name == _forced and not x.is_meta:  # nothing is computed for meta tensors
            _refuse(backend.name, backend.obstacle(x, *arguments))
            return backend
    for backend in backends[:-1]:
        if backend.automatic and backend.obstacle(x, *arguments) is None:
            return backend
    return backends[-1]


@contextmanager
def observed_calls() -> Iterator[list[Call]]:
    """Yield a list that collects each call of an operation inside the block."""
    global _observed
    previous, _observed = _observed, []
    try:
        yield _observed
    finally:
        _observed = previous


def forced_backend() -> str | None:
    return _forced


@contextmanager
def attention_backend(name: Literal["native", "triton", "sdpa", "eager", "reference"]) -> Iterator[None]:
    """Force one backend inside the block, where otherwise each call gets the best one that can take it.

    An operation that has no backend of this name still chooses for itself, and tracers and exporters always record
    the reference. Fused blocks use their kernels unless a backend other than ``"native"`` is forced.

    Like ``torch.nn.attention.sdpa_kernel``, it holds for the whole process, since autograd has threads of its
    own. With activation checkpointing, keep the backward pass inside the block too.

    Args:
        name: ``"native"`` is our CPU kernels, and ``"reference"`` is the plain form of each operation. For softmax
            attention, ``"sdpa"`` is PyTorch's fused kernel, and ``"triton"`` is our GPU kernel. For additive attention
            and the shift, ``"eager"`` is PyTorch code tuned for speed.

    Returns:
        A context manager.

    Raises:
        RuntimeError: If the backend is not installed, or cannot take a call inside the block. The message says why.

    Examples:
        >>> with attention_backend("sdpa"):
        ...     pass
    """
    global _forced
    check_choice("backend", name, BACKENDS)
    _refuse(name, BACKENDS[name]())
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous


def _refuse(name: str, reason: str | None) -> None:
    if reason is not None:
        raise BackendError(f"the {name} backend cannot run: {reason}")
