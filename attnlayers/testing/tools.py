"""The points on PyTorch's tools: checkpointing, function transforms, the compiler and the exporters."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.utils.checkpoint import checkpoint

from .search import blamed
from .subject import (
    SINGLE,
    Subject,
    expect_close,
    expect_close_gradients,
    gradients,
    projection,
    run,
    trainable,
)

_OTHER_SIZES = [(3, 2), (8, 12), (21, 34)]
_LARGEST_SIDE = 4096


@contextmanager
def _usual(subject: Subject) -> Iterator[tuple[nn.Module, list[Tensor]]]:
    """Yield a layer and its inputs, and blame any error on them. The tools warn about their own internals."""
    draw = subject.usual()
    with blamed(draw), warnings.catch_warnings(action="ignore"):
        yield subject.build(draw), subject.inputs(draw)


def _expect_the_same(wrapped: Callable[..., Any], layer: nn.Module, inputs: list[Tensor], when: str) -> None:
    leaves = trainable(layer, inputs)
    found, wanted = run(wrapped, inputs), run(layer, inputs)
    expect_close(found, wanted, SINGLE, f"its result changes {when}")
    expect_close_gradients(gradients(found, leaves), gradients(wanted, leaves), SINGLE, f"changes {when}")


def checkpointing(subject: Subject) -> None:
    with _usual(subject) as (layer, inputs):
        checkpointed = partial(checkpoint, lambda *given: run(layer, given), use_reentrant=False)
        _expect_the_same(checkpointed, layer, inputs, "with activation checkpointing")


def transforms(subject: Subject) -> None:
    with _usual(subject) as (layer, inputs):
        wanted = run(layer, inputs)
        for has_grad in (True, False):
            with torch.set_grad_enabled(has_grad):
                mapped = run(torch.vmap(layer), [x[:, None] for x in inputs])
            expect_close([y[:, 0] for y in mapped], wanted, SINGLE, "its result changes under torch.vmap")

        def loss(weights: dict[str, Tensor]) -> Tensor:
            return projection(run(lambda *given: torch.func.functional_call(layer, weights, given), inputs))

        if weights := trainable(layer, []):
            slopes = torch.func.grad(loss)(weights), gradients(wanted, weights)
            expect_close_gradients(*slopes, SINGLE, "changes under torch.func.grad")


def compiles(subject: Subject) -> None:
    torch.compiler.reset()  # it builds only a few graphs for one forward function, and then refuses
    with _usual(subject) as (layer, inputs):
        _expect_the_same(torch.compile(layer, fullgraph=True, backend="aot_eager"), layer, inputs, "when compiled")


def exports(subject: Subject) -> None:
    with _usual(subject) as (layer, _):
        _expect_right_at(_OTHER_SIZES, subject, layer, _exported(subject, layer).module())


def onnx(subject: Subject) -> None:
    import onnxruntime

    with _usual(subject) as (layer, _):
        program: Any = torch.onnx.export(_exported(subject, layer), verbose=False, optimize=False)
        session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())

        def graph(*given: Tensor) -> list[Tensor]:
            feed = {each.name: x.numpy() for each, x in zip(session.get_inputs(), given, strict=True)}
            return [torch.from_numpy(y) for y in session.run(None, feed)]

        _expect_right_at([(1, 1), *_OTHER_SIZES], subject, layer, graph)


def _expect_right_at(
    sizes: list[tuple[int, int]], subject: Subject, layer: nn.Module, graph: Callable[..., Any]
) -> None:
    for size in sizes:
        draw = subject.sized(subject.usual(), *(side * subject.multiple_of for side in size))
        with blamed(draw), torch.no_grad():
            inputs = subject.inputs(draw)
            expect_close(run(graph, inputs), run(layer, inputs), SINGLE, "a graph exported at another size is wrong")


def _exported(subject: Subject, layer: nn.Module) -> ExportedProgram:
    """Export with every axis dynamic that changes with the map's size.

    Naming the height and the width makes the export prove its graph right for all of them. That is not possible
    where an input has an axis such as H W.
    """
    if subject.exported is None:
        step, usual = subject.multiple_of, subject.usual()
        draw = subject.sized(usual, 9 * step, 6 * step)
        inputs, larger = subject.inputs(draw), subject.inputs(subject.sized(usual, 10 * step, 7 * step))
        lengths = [
            {axis: length for axis, length in enumerate(x.shape) if length != other.shape[axis]}
            for x, other in zip(inputs, larger, strict=True)
        ]
        height, width = (Dim(name, min=2, max=_LARGEST_SIDE) for name in ("height", "width"))
        named = {draw.height: height * step, draw.width: width * step} if step > 1 else {9: height, 6: width}
        can_name = all(length in named for each in lengths for length in each.values())
        axes = [{axis: named[n] if can_name else Dim.DYNAMIC for axis, n in each.items()} for each in lengths]
        subject.exported = torch.export.export(layer, tuple(inputs), dynamic_shapes=tuple(axes))
    return subject.exported
