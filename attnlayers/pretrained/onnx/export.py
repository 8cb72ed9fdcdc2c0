"""Export to ONNX, checked in onnxruntime."""

import os
from pathlib import Path
from typing import Any

import torch

from ...extras import require
from ...models.network import Network, as_network
from ...storage import atomic
from ..saved import config_of, empty_model, fill, to_json

TOLERANCE = 1e-3  # a quarter of an 8-bit level
_ATTEMPTS = 4  # rounding can flip a pixel's category in ATD; a wrong graph fails on every image


def export_onnx(model: Network, path: str | os.PathLike[str], *, overwrite: bool = True) -> float:
    """Write a network as one ONNX file, whose input ``image`` may have any batch, height and width.

    The graph is first run in onnxruntime at two other sizes than it was traced at, neither a multiple of the
    window. If it differs from PyTorch by over 0.001, this raises a ValueError and writes nothing.

    Args:
        model: An MLAAN, HAT, ATD or CARN. It is exported in float32 and in eval mode, and is left as it is.
        path: The file to write.
        overwrite: Whether a file of that name is replaced. Otherwise it stays, and this raises a FileExistsError.

    Returns:
        The largest difference from PyTorch that the check found.
    """
    require("export", "ONNX export")
    import onnx_ir

    from .tracing import trace

    model = as_network(getattr(model, "_orig_mod", model))
    weights = {key: value.cpu() for key, value in model.state_dict().items()}
    model = fill(empty_model("the model", config_of(model)), "the model", weights)
    window = model.tiling().multiple
    side = window * -(-12 // window)
    traced = trace(model, 3 * side + 2, 2 * side + 3)
    traced.metadata_props["attnlayers"] = to_json(config_of(model))
    graph = onnx_ir.to_proto(traced).SerializeToString()
    error = _check(model, graph, [(1, model.in_chans, side + 1, 3 * side - 1), (3, model.in_chans, 3, 1)])
    with atomic(Path(path).expanduser(), overwrite) as partial:
        partial.write_bytes(graph)
    return error


@torch.no_grad()
def _check(model: Network, graph: bytes, shapes: list[tuple[int, ...]]) -> float:
    import onnxruntime

    options, random = onnxruntime.SessionOptions(), torch.Generator().manual_seed(0)
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()

    def difference(session: Any, shape: tuple[int, ...]) -> float:
        for _ in range(_ATTEMPTS):
            image = torch.rand(shape, generator=random)
            actual, expected = torch.from_numpy(session.run(None, {"image": image.numpy()})[0]), model(image)
            error = float((actual - expected).abs().max()) if actual.shape == expected.shape else torch.inf
            if error <= TOLERANCE:
                return error
        raise ValueError(f"at {shape[3]}x{shape[2]} it differs from PyTorch by {error:.2g}")

    try:
        session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        return max(difference(session, shape) for shape in shapes)
    except Exception as error:  # onnxruntime's errors share no base class
        raise ValueError(f"the ONNX graph failed its check, so nothing was written: {error}") from error
