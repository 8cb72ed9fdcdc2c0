"""From a network to an ONNX graph for every image size.

Tracing with symbolic sizes takes seconds for each block. So each kind of block is traced once, as a function of
its weights, and the network is traced with a call in each block's place. The calls are then inlined.
"""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor, nn

from ...models.image_model import ImageModel
from ...modules import copy_of
from .branches import Size, doubtful_sizes
from .simplification import inline_and_simplify

OPSET = 18
_DOMAIN = "attnlayers"
_KNOWN_PACKAGES = ("attnlayers.layers.", "attnlayers.fused.", "torch.nn.", "timm.layers.")
_MAP_AXES = {0: "batch", 2: "height", 3: "width"}


def trace(model: ImageModel, height: int, width: int) -> tuple[ir.Model, set[Size]]:
    """The graph of a float32 network in eval mode, and the sizes at which it is in doubt. These sizes are examples."""
    model, image = copy_of(model), torch.zeros(2, model.in_chans, height, width)
    examples, kinds = _examples(model, image), dict[str, _Call]()
    for stack in model.block_stacks():
        for index, block in enumerate(stack):
            if block in examples:
                kind = _kind_of(block, examples[block])
                stack[index] = _Call(
                    kinds[kind].name if kind in kinds else f"Block{len(kinds)}", block, examples[block]
                )
                kinds.setdefault(kind, stack[index])  # type: ignore[arg-type]
    program = _export(model, [image], [_MAP_AXES], input_names=["image"], output_names=["enlarged"])
    whole, doubtful = program.model, doubtful_sizes(program.exported_program, (len(image), height, width))

    for call in kinds.values():
        inputs = [torch.zeros(2, x.shape[1], height, width) if x.ndim == 4 else x for x in call.example.tensors]
        axes = [_MAP_AXES if x.ndim == 4 else {0: "batch"} for x in inputs]
        weights, name = [parameter.detach() for parameter in call.block.parameters()], call.name
        graph = _export(_OfWeights(call), [(*inputs, *weights)], [(*axes, *[None] * len(weights))]).model.graph
        for value in (value for node in graph for value in node.outputs):
            value.shape = None  # its symbols belong to another trace than the network's
        function = ir.Function(_DOMAIN, name, graph=graph, attributes=[])
        whole.functions[function.identifier()] = function

    inline_and_simplify(whole)
    scale = model.scale
    whole.graph.outputs[0].shape = ir.Shape(["batch", model.in_chans, f"{scale}*height", f"{scale}*width"])
    return whole, doubtful


class _Example(NamedTuple):
    """What a block returns. Each result has the shape of the input at its place, with a batch axis."""

    outputs: tuple[Tensor | None, ...]
    is_tuple: bool

    @property
    def tensors(self) -> list[Tensor]:
        return [torch.zeros(x.shape) for x in self.outputs if x is not None]


@torch.no_grad()
def _examples(model: ImageModel, image: Tensor) -> dict[nn.Module, _Example]:
    """For each block that can be a function: it is made of known modules alone, and keeps its inputs' shapes."""
    examples = {}

    def note(block: nn.Module, inputs: tuple, output: Any) -> None:
        outputs = output if isinstance(output, tuple) else (output,)
        shapes = [[None if x is None else x.shape[-2:] for x in each] for each in (inputs, outputs)]
        if shapes[0] == shapes[1] and inputs[0].shape == outputs[0].shape:
            examples[block] = _Example(outputs, isinstance(output, tuple))

    with ExitStack() as hooks:
        for block in (block for stack in model.block_stacks() for block in stack):
            is_known = all(type(part).__module__.startswith(_KNOWN_PACKAGES) for part in block.modules())
            if is_known and any(True for _ in block.parameters()) and not any(True for _ in block.buffers()):
                hooks.enter_context(block.register_forward_hook(note))
        model(image)
    return examples


def _kind_of(block: nn.Module, example: _Example) -> str:
    """Return a text that is the same for blocks that compute the same function. Drop path plays no part."""
    printed = [line for line in repr(block).splitlines() if "drop_path" not in line]
    parts = (part for name, part in block.named_modules() if "drop_path" not in name)
    numbers = [value for part in parts for value in vars(part).values() if isinstance(value, int | float)]
    return repr((printed, numbers, [x is None for x in example.outputs]))


class _Call(nn.Module):
    """Stands in for a block, as one node that takes the block's inputs and then its weights."""

    def __init__(self, name: str, block: nn.Module, example: _Example) -> None:
        super().__init__()
        self.name, self.block, self.example = name, block, example
        self.ranks = [None if x is None else x.ndim for x in example.outputs]

    def forward(self, x: Tensor, *others: Tensor | None) -> Any:
        given = ((each, rank) for each, rank in zip(others, self.ranks[1:], strict=True) if each is not None)
        inputs = [x, *(each if each.ndim == rank else each.expand(x.shape[0], *each.shape) for each, rank in given)]
        outputs = torch.onnx.ops.symbolic_multi_out(
            f"{_DOMAIN}::{self.name}",
            [*inputs, *self.block.parameters()],
            dtypes=[each.dtype for each in inputs],
            shapes=[each.shape for each in inputs],
            version=1,
        )
        return self.with_gaps(outputs) if self.example.is_tuple else outputs[0]

    def with_gaps(self, tensors: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
        """The tensors, with None at each place where the block takes and gives None."""
        remaining = iter(tensors)
        return tuple(None if rank is None else next(remaining) for rank in self.ranks)


class _OfWeights(nn.Module):
    """A block as the function that `_Call` calls."""

    def __init__(self, call: _Call) -> None:
        super().__init__()
        self.calls = [call]  # in a list, so that the block's weights are no part of this module

    def forward(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        (call,) = self.calls
        names = [name for name, _ in call.block.named_parameters()]
        weights = dict(zip(names, tensors[-len(names) :], strict=True))
        output = torch.func.functional_call(call.block, weights, call.with_gaps(tensors))
        return tuple(each.clone() for each in (output if call.example.is_tuple else [output]) if each is not None)


def _export(module: nn.Module, inputs: list, axes: list, **names: Any) -> Any:
    with _quiet(), torch.no_grad():
        return torch.onnx.export(
            module.eval(),
            tuple(inputs),
            dynamic_shapes=tuple(axes),
            opset_version=OPSET,
            optimize=False,
            verbose=False,
            **names,
        )


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns about its own internals, which a user can do nothing about."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
