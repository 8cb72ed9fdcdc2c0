"""From a network to an ONNX graph for every image size.

Tracing with symbolic sizes takes seconds for each block. So each kind of block is traced once, as a function of
its weights, and the network is traced with a call in each block's place. The calls are then inlined.
"""

import copy
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor, nn

from ...layers.atd import ATDLayer
from ...models.network import Network

OPSET = 18
_DOMAIN = "attnlayers"
_MAP_AXES = {0: "batch", 2: "height", 3: "width"}


def trace(model: Network, height: int, width: int) -> ir.Model:
    """The graph of a float32 network in eval mode. The sizes are only examples."""
    model, kinds = copy.deepcopy(model), dict[str, tuple[str, nn.Module]]()
    for stack in model.block_stacks():
        for index, block in enumerate(stack):
            # Within one network, blocks that print alike compute alike; drop path's rate is idle in eval mode.
            kind = "".join(line for line in repr(block).splitlines() if "drop_path" not in line)
            stack[index] = _Call(kinds.setdefault(kind, (f"Block{len(kinds)}", block))[0], block)
    image = torch.zeros(2, model.in_chans, height, width)
    whole = _export(model, [image], [_MAP_AXES], input_names=["image"], output_names=["enlarged"])

    inputs, axes = [torch.zeros(2, model.settings["dim"], height, width)], [_MAP_AXES]
    if model.settings.get("use_tdca"):
        inputs.append(torch.zeros(2, model.settings["num_tokens"], model.settings["dim"]))
        axes.append({0: "batch"})
    for name, block in kinds.values():
        weights = [parameter.detach() for parameter in block.parameters()]
        graph = _export(_OfWeights(block), [(*inputs, *weights)], [(*axes, *[None] * len(weights))]).graph
        for value in (value for node in graph for value in node.outputs):
            value.shape = None  # its symbols belong to another trace than the network's
        function = ir.Function(_DOMAIN, name, graph=graph, attributes=[])
        whole.functions[function.identifier()] = function

    # Not the full optimiser, which would expand the bias tables; a runtime does that when it loads the file.
    ir.passes.Sequential(
        passes.InlinePass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.ClearMetadataAndDocStringPass(),  # stack traces, with the paths of the machine that exported
    )(whole)
    scale = model.scale
    whole.graph.outputs[0].shape = ir.Shape(["batch", model.in_chans, f"{scale}*height", f"{scale}*width"])
    return whole


class _Call(nn.Module):
    """Stands in for a block, as one node that takes the block's inputs and then its weights."""

    def __init__(self, name: str, block: nn.Module) -> None:
        super().__init__()
        self.name, self.block = name, block

    def forward(self, x: Tensor, dictionary: Tensor | None = None) -> Any:
        inputs = [x] if dictionary is None else [x, dictionary.expand(x.shape[0], -1, -1)]
        outputs = torch.onnx.ops.symbolic_multi_out(
            f"{_DOMAIN}::{self.name}",
            [*inputs, *self.block.parameters()],
            dtypes=[each.dtype for each in inputs],
            shapes=[each.shape for each in inputs],
            version=1,
        )
        return (*outputs, None)[:2] if isinstance(self.block, ATDLayer) else outputs[0]


class _OfWeights(nn.Module):
    """A block as the function that `_Call` calls."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.blocks = [block]  # in a list, so that its weights are no part of this module

    def forward(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        (block,) = self.blocks
        names = [name for name, _ in block.named_parameters()]
        inputs, weights = tuple(tensors[: -len(names)]), dict(zip(names, tensors[-len(names) :], strict=True))
        if not isinstance(block, ATDLayer):
            return (torch.func.functional_call(block, weights, inputs),)
        outputs = torch.func.functional_call(block, weights, (*inputs, None)[:2])
        return tuple(each.clone() for each in outputs if each is not None)


def _export(module: nn.Module, inputs: list, axes: list, **names: Any) -> ir.Model:
    with _quiet(), torch.no_grad():
        program: Any = torch.onnx.export(
            module.eval(),
            tuple(inputs),
            dynamic_shapes=tuple(axes),
            opset_version=OPSET,
            optimize=False,
            verbose=False,
            **names,
        )
    return program.model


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
