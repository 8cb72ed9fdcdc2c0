"""The patterns' part of the GPU report: SDPA's general path beside plain PyTorch, a row as soon as it is measured."""

import argparse

from attnlayers import attention_backend

from .patterns import HEAD_WIDTHS, TIMES, patterns, time_pattern
from .report import failure, markdown_row, markdown_table

SIDES = {"cuda": 256, "cpu": 32}
ROUNDS = {"cuda": 9, "cpu": 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    device, failures = parser.parse_args().device, 0
    side, head_width = SIDES[device], HEAD_WIDTHS[-1]
    print(f"One map of {side}x{side}, on SDPA.\n\n{markdown_table(TIMES, [])}", flush=True)
    for name in patterns(side):
        try:
            with attention_backend("sdpa"):
                cells = time_pattern(name, side, head_width, ROUNDS[device], device)
        except Exception as error:  # the report is there to show it
            failures += 1
            cells = [name, str(head_width), failure(error), "", "", "", ""]
        print(markdown_row(cells), flush=True)
    raise SystemExit(1 if failures else 0)


if __name__ == "__main__":
    main()
