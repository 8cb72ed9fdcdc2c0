"""Output for people. File names and other users' text stay text: no markup, no control characters."""

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn


def plain(text: object) -> str:
    """One printable line, with anything else escaped."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def console(*, stderr: bool = True, quiet: bool = False) -> Console:
    return Console(stderr=stderr, quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True)


def progress_bar(on: Console) -> Progress:
    """A bar with a time estimate, drawn only on a terminal."""
    label = TextColumn("{task.description}", markup=False)
    columns = (label, BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    return Progress(
        *columns, console=on, transient=True, disable=on.quiet or not on.is_terminal, speed_estimate_period=300
    )


def aligned(lines: list[list[str]]) -> str:
    """Columns of text, never cut or wrapped."""
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    return "".join("  ".join(map(set_cell_size, line, widths)).rstrip() + "\n" for line in lines)


def print_table(header: list[str], rows: list[list[str]]) -> None:
    print(aligned([[plain(cell) for cell in row] for row in [header, *rows]]), end="")
