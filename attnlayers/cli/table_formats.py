"""A table as text, Markdown, LaTeX or CSV. In each, a name stays text: it can start no markup and no formula."""

import csv
import io
import re
from typing import Literal

from ..terminal import aligned, plain

TableFormat = Literal["text", "markdown", "latex", "csv"]

_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[*"},  # at the start of a row, these would belong to the line break before
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


def format_table(header: list[str], rows: list[list[str]], table_format: TableFormat) -> str:
    """The first column holds names, and the others numbers."""
    lines, numbers = [[plain(cell) for cell in row] for row in [header, *rows]], len(header) - 1
    match table_format:
        case "text":
            return aligned(lines)
        case "markdown":
            top, *body = ([re.sub(r"[\\`*_\[\]<>|~&$!@:]", r"\\\g<0>", cell) for cell in row] for row in lines)
            return "".join(f"| {' | '.join(row)} |\n" for row in [top, ["---", *["---:"] * numbers], *body])
        case "latex":
            first, *others = (
                " & ".join(cell.translate(str.maketrans(_LATEX)) for cell in row) + r" \\" for row in lines
            )
            begin = rf"\begin{{tabular}}{{l{'r' * numbers}}}"
            return "\n".join([begin, r"\hline", first, r"\hline", *others, r"\hline", r"\end{tabular}", ""])
        case "csv":
            text = io.StringIO()
            # A spreadsheet would run a cell that starts like a formula.
            cells = (
                [f"'{cell}" if re.match(r"\s*[=+@-]", cell) and not _is_number(cell) else cell for cell in row]
                for row in lines
            )
            csv.writer(text, lineterminator="\n").writerows(cells)
            return text.getvalue()


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"-?\d+(\.\d+)?", cell))
