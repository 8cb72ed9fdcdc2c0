import json
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from torch.testing import assert_close

import attnlayers as al
from attnlayers.pretrained.catalogue import CATALOGUE, LICENCES
from attnlayers.training.recipe import load_recipe

from ..helpers import FIXTURES, randomise, small


@pytest.fixture
def folder(tmp_path):
    al.save_pretrained(small("mlaan-x2"), tmp_path / "my model [1]")
    return tmp_path / "my model [1]"


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mlaan-softmax-x3", {"head_split": (2, 0, 2), "window_size": 3, "in_chans": 1}),
        ("hat-x2", {"cab_weight": 0.3, "use_ocab": False}),
        ("atd-light-x2", {"category_size": np.int64(7)}),
        ("carn-m-x3", {}),
    ],
)
def test_round_trip(name, settings, tmp_path):
    model = randomise(small(name, **settings), 0.1)
    al.save_pretrained(model, str(tmp_path))
    generator = torch.get_rng_state()
    loaded = al.from_pretrained(str(tmp_path))
    assert torch.get_rng_state().equal(generator)
    image = torch.rand(1, model.in_chans, 9, 7)
    assert loaded(image).equal(model(image))
    assert not loaded.training
    assert all(p.requires_grad for p in loaded.parameters())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize("name", ["mlaan", "hat", "atd", "carn"])
def test_format_1_still_computes_the_same(name):
    known = load_file(FIXTURES / "saved-v1" / "outputs.safetensors")
    assert_close(al.from_pretrained(FIXTURES / "saved-v1" / name)(known["input"]), known[name])


def test_a_compiled_model_saves_and_a_loaded_one_can_replace_its_own_files(folder):
    model = al.from_pretrained(folder)
    al.save_pretrained(torch.compile(model), folder, dtype=torch.float16)
    assert_close(al.from_pretrained(folder / "model.safetensors").head.weight, model.head.weight.half().float())


def test_a_saved_carn_takes_another_of_its_scales(tmp_path):
    al.save_pretrained(small("carn-x4"), tmp_path)
    assert al.from_pretrained(tmp_path, scale=3)(torch.rand(1, 3, 2, 2)).shape[-1] == 6
    with pytest.raises(ValueError, match="enlarges by 2 or 3 or 4, not by 5"):
        al.from_pretrained(tmp_path, scale=5)


def test_a_model_that_could_not_be_loaded_does_not_replace_a_good_one(folder):
    before = (folder / "model.safetensors").read_bytes()
    broken = small("mlaan-x2")
    broken.head.bias.data[0] = 1e6
    with pytest.raises(ValueError, match="infinite"):
        al.save_pretrained(broken, folder, dtype=torch.float16)
    broken.extra = torch.nn.Linear(1, 1)
    with pytest.raises(ValueError, match="extra is of class Linear"):
        al.save_pretrained(broken, folder)
    assert (folder / "model.safetensors").read_bytes() == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c["settings"].pop("window_size"), "config.json: the setting 'window_size' is missing"),
        (lambda c: c["settings"].update(windowsize=4), "config.json: unknown setting.*'window_size'"),
        (lambda c: c["settings"].update(depth="2"), "config.json: depth must be an integer"),
        (lambda c: c["settings"].update(depth=10**9), "config.json: depth must be an integer from 1 to"),
        (lambda c: c["settings"].update(dim=4 * 10**18), "config.json: dim must be an integer from 1 to"),
        (lambda c: c["settings"].update(depth=3), "model.safetensors: .*missing tensors"),
        (lambda c: c["settings"].update(dim=32), "model.safetensors: .*has shape"),
        (lambda c: c.update(format_version=2), "config.json: .*upgrade attnlayers"),
        (lambda c: c.update(architecture="os"), "config.json: unknown architecture"),
        (lambda c: c.clear(), "config.json: not the config of an attnlayers model"),
    ],
)
def test_a_wrong_config_is_refused(folder, change, message):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        al.from_pretrained(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_loads(folder, encoding):
    config = folder / "config.json"
    config.write_text(config.read_text(), encoding=encoding, newline="\r\n")
    assert al.from_pretrained(folder).scale == 2


@pytest.mark.parametrize(("name", "cause"), [("config.json", "not valid JSON"), ("model.safetensors", "truncated")])
@pytest.mark.parametrize("cut", [0, 50, -9])
def test_a_truncated_file_is_named(folder, name, cause, cut):
    (folder / name).write_bytes((folder / name).read_bytes()[:cut])
    with pytest.raises(ValueError, match=f"{name}: {cause}"):
        al.from_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mlan-x4", "did you mean 'mlaan-x4'"),
        ("MLAAN_X4", "did you mean 'mlaan-x4'"),
        ("atd-x2", "no weights are published"),
        ("missing.pth", "no such file"),
    ],
)
def test_an_unknown_name(name, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        al.from_pretrained(name)


@pytest.mark.parametrize("name", al.list_models("mlaan-*", pretrained=True))
def test_the_bundled_weights_are_small_load_as_float32_and_have_a_current_card(name):
    entry, model = CATALOGUE[name], al.from_pretrained(name)
    folder = entry.source.fetch(entry.sha256)
    assert (folder / "model.safetensors").stat().st_size < 2_000_000
    assert {p.dtype for p in model.parameters()} == {torch.float32}
    assert model.settings == al.create_model(name.removesuffix("-real"), device="meta").settings
    card = ModelCard.load(folder / "README.md")
    assert all(f"| {each} | {score:.2f} |" in card.text for each, score in entry.measured.items())
    assert {x.dataset_name: x.metric_value for x in card.data.eval_results if x.metric_type == "psnr"} == entry.measured
    assert (card.data.license, "DIV2K" in card.text) == ("cc-by-sa-4.0", bool(entry.teacher_terms))
    recipe = load_recipe(re.search(r"attnlayers train (\S+)", card.text)[1])
    assert (recipe.model, recipe.init, "init=" in card.text) == (name.removesuffix("-real"), None, False)
    assert bool(recipe.teacher) == bool(entry.teacher_terms)


@pytest.mark.parametrize("name", al.list_models(pretrained=True))
def test_the_catalogue_states_each_models_size(name):
    settings = {"upsampler": "nearest+conv"} if name == "swinir-x4-real" else {}
    model = al.create_model(name.removesuffix("-real"), **settings, device="meta")
    assert CATALOGUE[name].licence in LICENCES
    assert (CATALOGUE[name].scale, CATALOGUE[name].parameters) == (
        model.scale,
        sum(p.numel() for p in model.parameters()),
    )


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import attnlayers.cli; attnlayers.list_models(pretrained=True)", "torch numpy"),
        ("import attnlayers as al; al.MLAW(8); al.ATDBlock(8)", "timm pyvips typer accelerate safetensors"),
        ("import attnlayers as al; al.from_pretrained('mlaan-x4')", "timm pyvips huggingface_hub torch._dynamo"),
    ],
)
def test_imports_are_lazy(code, absent):
    loaded = subprocess.check_output([sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], text=True)
    assert not set(absent.split()) & set(loaded.split())


@pytest.mark.parametrize(
    "files", [{"config.json": '{"model_type": "bert"}'}, {"config.json": "not JSON"}, {"model.safetensors": "theirs"}]
)
def test_another_programs_files_are_never_replaced(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(FileExistsError, match="not part of an attnlayers model"):
        al.save_pretrained(small("mlaan-x2"), tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files
