import re
from pathlib import Path

import pytest
import torch

from attnlayers.training.recipe import load_recipe

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("attnlayers/pretrained/weights/*/*.md")])


def blocks(language):
    return [
        pytest.param(code, id=f"{page.parent.name}-{page.stem}-{number}")
        for page in PAGES
        if page.name not in ("tutorial.md", "your-layer.md")  # their blocks build on each other, and have own tests
        for number, code in enumerate(re.findall(f"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
    ]


@pytest.mark.parametrize("code", blocks("python"))
def test_python_examples_run(code, tmp_path, monkeypatch):
    if '"cuda"' in code and not torch.cuda.is_available():
        pytest.skip("this example needs a CUDA device")
    monkeypatch.chdir(tmp_path)
    exec(code, {})


def test_no_example_escapes_by_another_name():
    assert blocks("py") == blocks("pycon") == []


@pytest.mark.parametrize("code", blocks("toml"))
def test_recipe_examples_load(code, tmp_path):
    (tmp_path / "recipe.toml").write_text(code)
    assert load_recipe(str(tmp_path / "recipe.toml")).phases()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^):#]+)[)#]", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
