"""Shrinking a traced ONNX graph, whose blocks each repeat the same arithmetic on sizes and indices."""

import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript.optimizer import fold_constants

_FOLDED_ELEMENTS = 64  # a larger limit would expand the bias tables; a runtime does that when it loads the file


def inline_and_simplify(model: ir.Model) -> None:
    """Inline the model's functions, fold small constants, and compute each repeated value once."""
    passes.InlinePass()(model)
    _share_shapes(model.graph)
    passes.CommonSubexpressionEliminationPass(size_limit=_FOLDED_ELEMENTS)(model)
    fold_constants(model, input_size_limit=_FOLDED_ELEMENTS, output_size_limit=_FOLDED_ELEMENTS)
    ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.DeduplicateInitializersPass(size_limit=_FOLDED_ELEMENTS),
        passes.CommonSubexpressionEliminationPass(),
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.ClearMetadataAndDocStringPass(),  # stack traces, with the paths of the machine that exported
    )(model)


def _share_shapes(graph: ir.Graph) -> None:
    """Make all ``Shape`` nodes that read maps of one symbolic shape read the first of these maps."""
    first: dict[str, ir.Value] = {}
    for node in graph:
        value = node.inputs[0] if node.op_type == "Shape" else None
        if value is not None and value.shape is not None and not value.shape.has_unknown_dim():
            node.replace_input_with(0, first.setdefault(str(value.shape), value))
