"""``attnlayers export``."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from ..extras import require
from ..terminal import console, plain
from .options import MODEL_HELP, Overwrite, load_model, refuse_existing


def export(
    model: Annotated[str, Argument(help=MODEL_HELP)],
    file_format: Annotated[
        Literal["onnx", "official"],
        Option("--format", help="onnx: one graph for any size. official: one file for spandrel and ComfyUI."),
    ],
    output: Annotated[Path, Option("--output", "-o", help="An .onnx file, or else a .pth or .safetensors one.")],
    scale: Annotated[int | None, Option(help="Which scale of a multi-scale checkpoint.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a model in a form that other programs open."""
    source = Path(model).expanduser()
    read = [source, (source.parent if source.name == "config.json" else source) / "model.safetensors"]
    refuse_existing([output], overwrite, [path for path in read if path.is_file()])
    if file_format == "official":
        from ..pretrained.official import export_official

        export_official(load_model(model, scale), output, overwrite)
        console().print(plain(f"Wrote {output}"))
        return
    require("export", "ONNX export")
    if output.suffix.lower() != ".onnx":
        raise ValueError(f"{output}: the name must end in .onnx")

    from ..pretrained.onnx.export import export_onnx

    network = load_model(model, scale)
    with console().status("Tracing and checking, which can take a few minutes"):
        error = export_onnx(network, output, overwrite=overwrite)
    console().print(plain(f"Wrote {output}; at other sizes, onnxruntime is within {error:.1e} of PyTorch"))
