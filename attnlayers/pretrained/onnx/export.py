"""Export to ONNX, checked in onnxruntime."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...extras import require
from ...models.adapter import as_image_model
from ...models.image_model import ImageModel
from ...modules import copy_of, for_inference
from ...storage import atomic
from ...torch_private import uncompiled
from ..saved import config_of, difference, is_registered, to_json

TOLERANCE = 1e-3  # a quarter of an 8-bit level
_MOST_PIXELS = 2**18
_ATTEMPTS = 4  # rounding can flip a pixel's category in ATD; a wrong graph fails on every image


def export_onnx(model: nn.Module, path: str | os.PathLike[str], *, overwrite: bool = True) -> float:
    """Write a network as one ONNX file, whose input ``image`` may have any batch, height and width.

    The graph is first run in onnxruntime at other sizes than it was traced at, which include one beyond each
    branch on the input's size. If it differs from PyTorch by over 0.001, this raises a ValueError and writes nothing.

    Args:
        model: Any image-to-image module. It is exported in float32 and in eval mode, and is left as it is.
        path: The file to write.
        overwrite: Whether a file of that name is replaced.

    Returns:
        The largest difference from PyTorch that the check found.

    Raises:
        ValueError: If PyTorch cannot export the model for every size, or the graph fails its check.
        FileExistsError: If the file exists, and ``overwrite`` is False.
        ModuleNotFoundError: Without the ``export`` extra.
    """
    require("export", "ONNX export")
    import onnx_ir

    from .tracing import trace

    plain = uncompiled(model)
    network = as_image_model(for_inference(copy_of(plain).to("cpu", torch.float32)))
    window = network.tiling().multiple
    side = window * -(-12 // window)
    try:
        traced, doubtful = trace(network, 3 * side + 2, 2 * side + 3)
    except torch.onnx.OnnxExporterError as failure:
        cause = str(failure.__cause__ or failure).strip().splitlines()[0]
        raise ValueError(f"PyTorch cannot export this {type(plain).__name__} for every size: {cause}") from failure
    for batch, height, width in doubtful:
        if batch * height * width > _MOST_PIXELS:
            size = f"{batch} x {width}x{height}"
            raise ValueError(f"the network has a branch at {size} pixels, too large to check, so nothing was written")
    if is_registered(plain) and difference(plain) is None:
        traced.metadata_props["attnlayers"] = to_json(config_of(plain))
    graph = onnx_ir.to_proto(traced).SerializeToString()
    sizes = [(1, side + 1, 3 * side - 1), (3, 3, 1), (1, 1, 3), *sorted(doubtful)]
    error = _check(network, graph, [(batch, network.in_chans, height, width) for batch, height, width in sizes])
    with atomic(Path(path).expanduser(), overwrite) as partial:
        partial.write_bytes(graph)
    return error


@torch.no_grad()
def _check(model: ImageModel, graph: bytes, shapes: list[tuple[int, ...]]) -> float:
    import onnxruntime

    options, random = onnxruntime.SessionOptions(), torch.Generator().manual_seed(0)
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()

    def error_at(session: Any, shape: tuple[int, ...]) -> float:
        for _ in range(_ATTEMPTS):
            image = torch.rand(shape, generator=random)
            actual, expected = torch.from_numpy(session.run(None, {"image": image.numpy()})[0]), model(image)
            error = float((actual - expected).abs().max()) if actual.shape == expected.shape else torch.inf
            if error <= TOLERANCE:
                return error
        raise ValueError(f"at {shape[3]}x{shape[2]} it differs from PyTorch by {error:.2g}")

    try:
        session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        return max(error_at(session, shape) for shape in shapes)
    except Exception as error:  # onnxruntime's errors share no base class
        raise ValueError(f"the ONNX graph failed its check, so nothing was written: {error}") from error
