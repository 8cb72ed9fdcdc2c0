"""``attnlayers table``."""

import time
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ..terminal import console, plain
from .evaluate import score_sets
from .options import Device, Ensemble, Jpeg, Models, Noise, Range, Rgb, load_labelled
from .sample import parse_size
from .table_formats import TableFormat, format_table

if TYPE_CHECKING:
    from ..models.image_model import ImageModel

_TIMED_PASSES = 5
_ENOUGH_SECONDS = 10


def table(
    models: Models,
    folders: Annotated[list[Path], Option("--on", metavar="FOLDER", help="A set to score on. Give it once a set.")],
    inputs: Annotated[
        list[Path] | None, Option(help="The folder of a set's inputs. Give it once for each --on.")
    ] = None,
    table_format: Annotated[TableFormat, Option("--format", help="How to write the table.")] = "text",
    scale: Annotated[int | None, Option(help="Left out, each model's own, and for bicubic the first model's.")] = None,
    size: Annotated[str, Option(metavar="WxH", help="The output size for multiply-adds and latency.")] = "1280x720",
    rgb: Rgb = False,
    noise: Noise = None,
    jpeg: Jpeg = None,
    ensemble: Ensemble = False,
    value_range: Range = None,
    device: Device = "auto",
) -> None:
    """Compare several models on several sets: PSNR, SSIM, parameters, multiply-adds and latency."""
    output_size = parse_size(size)

    import torch

    from ..analysis.protocol import Protocol

    protocol = Protocol(rgb, noise, jpeg, ensemble, value_range)
    networks = load_labelled(models, device, scale)
    first = next((network for _, network in networks if network is not None), None)
    names = [folder.resolve().name for folder in folders]
    names = names if len(set(names)) == len(names) else list(map(str, folders))
    header = ["Model", "Scale", "Parameters", "Multiply-adds (G)", "Latency (ms)"]
    header += [f"{name} {metric}" for name in names for metric in ("PSNR", "SSIM")]
    rows, notes = [], []
    for name, network in networks:
        own_scale = protocol.scale_of(network or first, scale)
        results = [scores for _, scores in score_sets(network, own_scale, folders, inputs, protocol)]
        costs = ["", "", ""] if network is None else _costs(name, network, output_size)
        scores = [text for each in results for text in (f"{each.psnr:.2f}", f"{each.ssim:.4f}")]
        rows.append([name, str(own_scale), *costs, *scores])
        notes += [
            *(note for each in results for note in each.notes),
            f"At x{own_scale}: {protocol.describe(own_scale)}",
        ]
    if first is not None:
        where = next(first.parameters(), torch.zeros(())).device
        threads = f" with {torch.get_num_threads()} threads" if where.type == "cpu" else ""
        notes.append(
            f"Costs are for one pass with an output of {size}; latency is fused, in float32, on {where}{threads}"
        )
    for note in dict.fromkeys(notes):
        console().print(plain(note))
    print(format_table(header, rows, table_format), end="")


def _costs(name: str, network: "ImageModel", output_size: tuple[int, int]) -> list[str]:
    from ..analysis.cost import count_cost

    shape = (1, network.in_chans, *(max(length // network.scale, 1) for length in output_size))
    try:
        multiply_adds = f"{count_cost(network, shape).multiply_adds / 1e9:.2f}"
    except RuntimeError as error:  # its forward pass needs real values
        console().print(plain(f"{name}: cannot count its multiply-adds ({str(error).splitlines()[0]})"))
        multiply_adds = ""
    parameters = sum(parameter.numel() for parameter in network.parameters())
    return [str(parameters), multiply_adds, f"{1000 * _seconds(network, shape):.1f}"]


def _seconds(network: "ImageModel", shape: tuple[int, ...]) -> float:
    """The median of a few forward passes, after one to warm up."""
    import torch

    from ..fused.fuse import fused_view

    fused, image = fused_view(network), torch.rand(shape).to(next(network.parameters(), torch.zeros(())))
    passes: list[float] = []
    while len(passes) <= _TIMED_PASSES and sum(passes[1:]) < _ENOUGH_SECONDS:
        began = time.perf_counter()
        with torch.no_grad():
            fused(image)[0, 0, 0, 0].item()  # waits for the device
        passes.append(time.perf_counter() - began)
    return median(passes[1:])
