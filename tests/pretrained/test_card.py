"""What a published model's card says, above all about the weights that it derives from."""

import shutil

import pytest
from huggingface_hub import ModelCard, RepoCard
from torch import nn

import attnlayers as al
from attnlayers.models.image_model import add_ancestors, ancestors_of
from attnlayers.pretrained.card import model_card
from attnlayers.pretrained.catalogue import CATALOGUE

from ..helpers import noise, run, small, write


@pytest.fixture
def photos(tmp_path):
    write(tmp_path / "my: photos/a.png", noise(32, 32))
    return tmp_path / "my: photos"


def card_of(hub, repo_id):
    return ModelCard(hub.files[f"{repo_id}/README.md"].decode())


def derived_from(*names):
    add_ancestors(model := small("mlaan-x2"), names)
    return model


def test_the_command_puts_the_licence_the_data_and_the_scores_on_the_card(hub, photos, tmp_path):
    al.save_pretrained(model := small("mlaan-x2"), tmp_path / "saved")
    options = ["--license", "mit", "--dataset", "me/photos", "--eval", photos]
    assert run("publish", tmp_path / "saved", "me/net", *options).code == 0
    data, scores = card_of(hub, "me/net").data, al.evaluate(model, photos)
    assert (data.license, data.datasets, data.base_model) == ("mit", ["me/photos"], None)
    assert [(x.dataset_name, x.metric_type, x.metric_value) for x in data.eval_results] == [
        ("my: photos", "psnr", pytest.approx(scores.psnr, abs=0.006)),
        ("my: photos", "ssim", pytest.approx(scores.ssim, abs=1e-4)),
    ]
    assert "their own cards" in run("publish", "bundled", "me", *options).err
    assert "must differ" in run("publish", "mlaan-x2", "me/twice", *options, "--eval", photos).err


def test_a_run_passes_on_the_terms_of_its_start_and_its_teacher(hub, photos, tmp_path):
    overrides = {"steps": 1, "data.patch": 8, "settings.depth": 1, "teacher": "mlaan-x4", "keep": "last"}
    for _ in range(2):  # the second time, the model comes from the checkpoint alone
        shutil.rmtree(tmp_path / "run/model", ignore_errors=True)
        net = al.train("finetune", photos, tmp_path / "run", overrides=overrides, quiet=True)
        assert ancestors_of(net) == ancestors_of(al.from_pretrained(tmp_path / "run/model"))
        assert ancestors_of(net) == ["mlaan-x4-real", "mlaan-x4"]
    assert run("publish", tmp_path / "run/model", "me/first").code == 0
    assert run("publish", "me/first", "me/second").code == 0
    card = card_of(hub, "me/second")
    assert (card.data.license, card.data.base_model) == ("cc-by-sa-4.0", ["me/first"])
    assert "`mlaan-x4-real`" in card.text
    assert card.text.count("academic research") == 1


def test_a_copy_of_bundled_weights_is_known_also_inside_another_module(tmp_path):
    entry = CATALOGUE["mlaan-x2"]
    shutil.copytree(entry.source.fetch(entry.sha256), tmp_path / "copy")
    assert ancestors_of(nn.Sequential(al.from_pretrained(tmp_path / "copy"))) == ["mlaan-x2"]


@pytest.mark.parametrize(
    ("ancestors", "chosen", "expected"),
    [
        ([], None, (None, None)),
        (["hat-x4"], None, ("apache-2.0", ["Acly/hat"])),
        (["hat-x4"], "mit", ("mit", ["Acly/hat"])),
        (["carn-m-x2", "mlaan-x2-real", "atd-x4-real"], None, ("cc-by-sa-4.0", None)),
        (["me/net", "<script>"], None, (None, None)),
    ],
)
def test_the_licence_and_the_base_model(hub, ancestors, chosen, expected):
    al.push_to_hub(derived_from(*ancestors), "me/net", license=chosen)
    data = card_of(hub, "me/net").data
    assert (data.license, data.base_model) == expected


def test_an_existing_card_gains_the_terms_once_and_may_not_contradict_them(hub):
    model = derived_from("mlaan-x2")
    with pytest.raises(ValueError, match=r"must be cc-by-sa-4\.0, not mit"):
        al.push_to_hub(model, "me/net", license="mit")
    assert hub.requests == []
    hub.private["me/net"] = True
    hub.files["me/net/README.md"] = b"---\nlicense: mit\nmodel-index: [{name: a}, {name: b}]\n---\nMine.\n"
    with pytest.raises(OSError, match=r"must be cc-by-sa-4\.0, not mit"):
        al.push_to_hub(model, "me/net")
    assert list(hub.files) == ["me/net/README.md"]
    al.push_to_hub(model, "me/net", license="cc-by-sa-4.0")
    card = RepoCard(hub.files["me/net/README.md"].decode())
    assert card.data.to_dict() == {"license": "cc-by-sa-4.0", "model-index": [{"name": "a"}, {"name": "b"}]}
    assert card.text.startswith("Mine.\n")
    assert "academic research" in card.text
    assert model_card(model, "me/net", str(card)) == str(card)
