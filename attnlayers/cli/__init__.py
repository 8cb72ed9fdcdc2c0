"""The ``attnlayers`` command. Each command imports torch only when it runs, so that help is instant."""

import signal
import sys

import typer

from ..terminal import plain
from .evaluate import evaluate
from .explain import explain
from .export import export
from .info import global_options, info
from .models import models
from .publish import publish
from .sample import sample
from .sifid import sifid
from .train import train
from .upscale import upscale

app = typer.Typer(
    help="Upscale and generate images, and train, score, explain, export and publish the models that do.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.callback()(global_options)
app.command()(upscale)
app.command("eval")(evaluate)
app.command()(train)
app.command()(sample)
app.command()(sifid)
app.command()(explain)
app.command()(export)
app.command()(publish)
app.command()(models)
app.command()(info)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # so partial files are removed
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="attnlayers", standalone_mode=False))
    except typer.TyperException as error:
        sys.exit(f"error: {plain(' '.join(error.format_message().split()))}")
    except (ValueError, OSError, MemoryError, ModuleNotFoundError) as error:
        sys.exit(f"error: {plain(error)}")
