"""The ``attnlayers`` command. Each command imports torch only when it runs, so that help is instant."""

import gc
import io
import signal
import sys
import warnings

import typer

from ..terminal import plain
from .compare import compare
from .evaluate import evaluate, score
from .explain import explain
from .export import export
from .info import global_options, info
from .models import models
from .options import advising_on_memory
from .publish import publish
from .sample import sample
from .sifid import sifid
from .table import table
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
app.command()(score)
app.command()(table)
app.command()(compare)
app.command()(train)
app.command()(sample)
app.command()(sifid)
app.command()(explain)
app.command()(export)
app.command()(publish)
app.command()(models)
app.command()(info)


def _exit_cleanly_on_signals() -> None:
    """Exit by an exception, so that partial files are removed. A signal that ``nohup`` ignores stays ignored."""
    for number in signal.Signals:
        if number.name in ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGBREAK") and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, frame: sys.exit(128 + number))


def collect_garbage_less_often() -> None:
    """A full collection visits all of torch's objects. Importing torch, or tracing a model, would cause many."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)


def main() -> None:
    _exit_cleanly_on_signals()
    collect_garbage_less_often()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name may have letters that the terminal lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings(), advising_on_memory("try a smaller image or model, or another --device"):
            warnings.showwarning = lambda message, *rest, **keywords: print(plain(message), file=sys.stderr)
            sys.exit(app(sys.argv[1:] or ["--help"], prog_name="attnlayers", standalone_mode=False))
    except typer.TyperException as error:
        sys.exit(f"error: {plain(' '.join(error.format_message().split()))}")
    except (ValueError, OSError, MemoryError, ModuleNotFoundError) as error:
        sys.exit(f"error: {plain(error)}")
