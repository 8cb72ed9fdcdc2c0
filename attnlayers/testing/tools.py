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

from .search import blamed, summary
from .subject import (
    SINGLE,
    Subject,
    expect,
    expect_close,
    expect_close_gradients,
    gradients,
    projection,
    run,
    trainable,
)

_EXPORTED_SIZE = (19, 22)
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
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3  # errors only
        session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)

        def graph(*given: Tensor) -> list[Tensor]:
            feed = {each.name: x.numpy() for each, x in zip(session.get_inputs(), given, strict=True)}
            return [torch.from_numpy(y) for y in session.run(None, feed)]

        _expect_right_at([(1, 1), *_OTHER_SIZES], subject, layer, graph)


def _expect_right_at(
    sizes: list[tuple[int, int]], subject: Subject, layer: nn.Module, graph: Callable[..., Any]
) -> None:
    """A graph may refuse sizes, as that of padded windows does for a single window. It must not give other numbers."""
    refusals = []
    for size in sizes:
        draw = subject.sized(subject.usual(), *(side * subject.multiple_of for side in size))
        with blamed(draw), torch.no_grad():
            inputs = subject.inputs(draw)
            try:
                found = run(graph, inputs)
            except Exception as error:
                refusals.append(f"its exported graph refuses {draw.height}x{draw.width} pixels ({summary(error)})")
                expect(len(refusals) < len(sizes), f"{refusals[-1]}, and every other new size")
            else:
                expect_close(found, run(layer, inputs), SINGLE, "a graph exported at another size is wrong")
    subject.limits += refusals[:1]


def _exported(subject: Subject, layer: nn.Module) -> ExportedProgram:
    """Export with every axis dynamic that changes with the map's size.

    Naming the height and the width makes the export prove its graph right for all of them. That is not possible
    where an input has an axis such as H W.
    """
    if subject.exported is not None:
        return subject.exported
    step, (height, width) = subject.multiple_of, _EXPORTED_SIZE
    inputs, larger = (
        tuple(subject.inputs(subject.sized(subject.usual(), (height + more) * step, (width + more) * step)))
        for more in (0, 1)
    )
    changing = [
        {axis: length for axis, length in enumerate(x.shape) if length != other.shape[axis]}
        for x, other in zip(inputs, larger, strict=True)
    ]
    sides = {height: Dim("height", min=2, max=_LARGEST_SIDE), width: Dim("width", min=2, max=_LARGEST_SIDE)}
    named = {length * step: side * step if step > 1 else side for length, side in sides.items()}
    if all(length in named for each in changing for length in each.values()):
        try:
            axes = tuple({axis: named[length] for axis, length in each.items()} for each in changing)
            subject.exported = torch.export.export(layer, inputs, dynamic_shapes=axes)
        except Exception:
            subject.limits.append("torch.export cannot prove its graph right for every height and width")
    if subject.exported is None:
        unnamed = tuple(dict.fromkeys(each, Dim.DYNAMIC) for each in changing)
        subject.exported = torch.export.export(layer, inputs, dynamic_shapes=unnamed)
    return subject.exported
