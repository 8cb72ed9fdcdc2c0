import csv
import io
import json

import pytest

import attnlayers as al
from attnlayers.cli.table_formats import format_table

from ..helpers import noise, run, write


def test_each_figure_is_that_of_eval_or_count_cost(near_bicubic, tmp_path):
    sets = [write(tmp_path / name / "a.png", noise(40, 40, seed=seed)).parent for seed, name in enumerate("AB")]
    result = run(
        "table", "bicubic", near_bicubic, "--on", sets[0], "--on", sets[1], "--format", "csv", "--size", "400x200"
    )
    bicubic, ours = csv.DictReader(io.StringIO(result.out))
    for row, arguments in ((bicubic, ["bicubic", "--scale", 2]), (ours, [near_bicubic])):
        for name, scores in zip("AB", json.loads(run("eval", *arguments, *sets, "--json").out)["sets"], strict=True):
            assert (row[f"{name} PSNR"], row[f"{name} SSIM"]) == (f"{scores['psnr']:.2f}", f"{scores['ssim']:.4f}")
    cost = al.count_cost(al.from_pretrained(near_bicubic), (1, 3, 100, 200))
    assert (ours["Parameters"], ours["Multiply-adds (G)"]) == (str(cost.parameters), f"{cost.multiply_adds / 1e9:.2f}")
    assert (float(ours["Latency (ms)"]) > 0, bicubic["Latency (ms)"]) == (True, "")


@pytest.mark.parametrize(
    ("table_format", "name", "written"),
    [
        ("text", "a\x1b[2J\nb", r"a\x1b[2J\nb  -1.5"),
        ("markdown", "a|b_*<i>[x](y)", r"| a\|b\_\*\<i\>\[x\](y) | -1.5 |"),
        ("latex", r"[a]_b&\input{x}%", r"{[}a]\_b\&\textbackslash{}input\{x\}\% & -1.5 \\"),
        ("csv", '=cmd("a,b")', '"\'=cmd(""a,b"")",-1.5'),
    ],
)
def test_names_stay_text(table_format, name, written):
    assert written in format_table(["Model", "PSNR"], [[name, "-1.5"]], table_format).splitlines()
