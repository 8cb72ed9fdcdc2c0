"""Downloading and publishing, with the real clients and a server on loopback."""

import hashlib
import re
import socket
from dataclasses import replace

import pytest
import torch
from huggingface_hub import constants
from spandrel.architectures.Compact import Compact
from torch.testing import assert_close

import attnlayers as al
from attnlayers.pretrained.catalogue import CATALOGUE
from attnlayers.pretrained.official import export_official
from attnlayers.pretrained.sources import HubModel, WebFile
from attnlayers.storage import sha256

from ..helpers import run, small
from ..models.own import Net
from .hub_server import COMMIT

HAT_S = "jaideepsingh/upscale_models/HAT/HAT-S_SRx4.pth"


@pytest.fixture(params=["hub", "web"])
def mirror(request, hub, tmp_path, monkeypatch):
    """Serves a small HAT as the catalogue's ``hat-s-x4``."""
    export_official(small("hat-x4"), tmp_path / "hat.pth")
    hub.files[HAT_S] = (tmp_path / "hat.pth").read_bytes()
    entry = replace(CATALOGUE["hat-s-x4"], sha256=hashlib.sha256(hub.files[HAT_S]).hexdigest())
    if request.param == "web":
        entry = replace(entry, source=WebFile(f"{hub.url}/{HAT_S.replace('/HAT/', f'/resolve/{COMMIT}/HAT/')}"))
    monkeypatch.setitem(CATALOGUE, "hat-s-x4", entry)
    return hub


def test_the_pinned_revision_is_downloaded_once(mirror):
    assert al.from_pretrained("hat-s-x4").scale == 4
    assert mirror.requests[-1].endswith(f"/{COMMIT}/HAT/HAT-S_SRx4.pth")
    mirror.requests.clear()
    assert al.from_pretrained("hat-s-x4").scale == 4
    assert mirror.requests == []


def test_a_damaged_download_is_refused_and_not_kept(mirror):
    good = mirror.files[HAT_S]
    mirror.files[HAT_S] = good[:-1] + b"x"
    with pytest.raises(ValueError, match="wrong SHA-256"):
        al.from_pretrained("hat-s-x4")
    mirror.files[HAT_S] = good
    assert al.from_pretrained("hat-s-x4").scale == 4


def test_a_failed_download_is_one_line(mirror):
    mirror.files.clear()
    with pytest.raises(OSError, match=r"^cannot download .*HAT-S_SRx4\.pth.*\Z"):
        al.from_pretrained("hat-s-x4")


def test_offline_mode_asks_no_server_and_uses_the_cache(mirror, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(OSError, match="cannot download"):
        al.from_pretrained("hat-s-x4")
    assert mirror.requests == []
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        assert al.from_pretrained("hat-s-x4").scale == 4


def test_a_file_from_google_drive_is_asked_for_checked_and_never_deleted(hub, tmp_path, monkeypatch):
    path = tmp_path / "torch/hub/attnlayers/atd-x4.pth"
    with pytest.raises(FileNotFoundError, match=rf"drive\.google\.com/file/d/1J9kR9.* {re.escape(str(path))}$"):
        al.from_pretrained("atd-x4")
    export_official(small("atd-x4"), path)
    with pytest.raises(ValueError, match="wrong SHA-256"):
        al.from_pretrained("atd-x4")
    monkeypatch.setitem(CATALOGUE, "atd-x4", replace(CATALOGUE["atd-x4"], sha256=sha256(path)))
    assert al.from_pretrained("atd-x4", al.ATD).scale == 4


def test_only_a_hub_id_takes_a_revision(hub, tmp_path):
    al.push_to_hub(small("mlaan-x2"), "me/net")
    al.from_pretrained("me/net", revision="older")
    assert "/me/net/resolve/older/config.json" in hub.requests
    al.save_pretrained(small("mlaan-x2"), tmp_path / "saved")
    for source in ("mlaan-x4", tmp_path / "saved", str(tmp_path / "saved/model.safetensors")):
        with pytest.raises(ValueError, match="only a Hub id takes a revision"):
            al.from_pretrained(source, revision="older")


def test_a_silent_server_is_given_up(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("attnlayers.pretrained.sources.SILENCE_SECONDS", 0.1)
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        pytest.raises(OSError, match=r"cannot download .*timed out"),
    ):
        WebFile(f"http://127.0.0.1:{silent.getsockname()[1]}/weights.pth").fetch("0" * 64)
    assert not [path for path in (tmp_path / "torch").rglob("*") if path.is_file()]


def test_the_carn_entries_pin_the_official_file(data, monkeypatch):
    file = data / "weights/carn_m.pth"
    monkeypatch.setattr(WebFile, "fetch", lambda self, expected: file)
    for scale in (2, 3, 4):
        assert al.from_pretrained(f"carn-m-x{scale}").scale == scale
        assert CATALOGUE[f"carn-m-x{scale}"].sha256 == hashlib.sha256(file.read_bytes()).hexdigest()


def test_round_trip_and_then_offline(hub, monkeypatch):
    model = small("atd-light-x3", category_size=7)
    assert al.push_to_hub(model, "me/my-model") == COMMIT
    assert 'al.from_pretrained("me/my-model")' in hub.files["me/my-model/README.md"].decode()
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        loaded = al.from_pretrained("me/my-model")
        assert loaded.settings == model.settings
        assert_close(loaded.state_dict(), model.state_dict())


def test_an_authors_card_is_kept_and_private_means_private(hub):
    hub.private["me/old"], hub.files["me/old/README.md"] = False, b"mine"
    with pytest.raises(OSError, match="exists and is public"):
        al.push_to_hub(small("mlaan-x2"), "me/old")
    assert list(hub.files) == ["me/old/README.md"]
    al.push_to_hub(small("mlaan-x2"), "me/old", private=False)
    assert hub.files["me/old/README.md"] == b"mine"
    assert run("publish", "me/old", "me/new", "--private").code == 0
    assert run("publish", "me/old", "me/unasked").code == run("publish", "me/old", "me/open", "--public").code == 0
    assert [hub.private[f"me/{name}"] for name in ("new", "unasked", "open")] == [True, True, False]


@pytest.mark.parametrize(("model", "target"), [("mlaan-x2", "me/mlaan-x4"), ("bundled", "me")])
def test_a_private_repository_is_not_reported_as_public(hub, model, target):
    hub.private["me/mlaan-x4"] = True
    result = run("publish", model, target, "--public")
    assert (result.code, result.out, "exists and is private" in result.err, hub.files) == (1, "", True, {})


def test_weights_on_the_hub_are_replaced_only_when_asked(hub):
    al.push_to_hub(small("mlaan-x2"), "me/net")
    before = dict(hub.files)
    result = run("publish", "mlaan-x2", "me/net")
    assert (result.code, "pass --overwrite" in result.err, hub.files) == (1, True, before)
    assert run("publish", "mlaan-x2", "me/net", "--overwrite").code == 0
    assert hub.files["me/net/model.safetensors"] != before["me/net/model.safetensors"]


def test_bundled_weights_move_to_the_hub_by_their_catalogue_entry_alone(hub, monkeypatch):
    expected = al.from_pretrained("mlaan-x4").state_dict()
    assert run("publish", "bundled", "me").out.startswith(f"Published me/mlaan-x4 at {COMMIT}")
    assert b"cc-by-sa-4.0" in hub.files["me/mlaan-x4/README.md"]
    monkeypatch.setitem(CATALOGUE, "mlaan-x4", replace(CATALOGUE["mlaan-x4"], source=HubModel("me/mlaan-x4", COMMIT)))
    assert_close(al.from_pretrained("mlaan-x4").state_dict(), expected)


def test_a_missing_config_is_an_error_and_a_mistyped_path_asks_no_server(hub, tmp_path, monkeypatch):
    with pytest.raises(OSError, match=r"cannot download huggingface\.co/me/absent"):
        al.from_pretrained("me/absent")
    hub.requests.clear()
    (tmp_path / "runs").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match="runs/modle: no such file"):
        al.from_pretrained("runs/modle")
    assert hub.requests == []


def test_a_registered_model_of_a_user_makes_the_round_trip(hub):
    model = Net(3).eval()
    al.push_to_hub(model, "me/own")
    assert "by 3. Loading it needs the code that registers `test-net`" in hub.files["me/own/README.md"].decode()
    assert_close(al.from_pretrained("me/own", Net).state_dict(), model.state_dict())


def test_a_network_of_spandrels_makes_the_round_trip(hub, tmp_path):
    torch.save(Compact(num_feat=8, num_conv=2, upscale=2).state_dict(), tmp_path / "net.pth")
    model, image = al.from_pretrained(tmp_path / "net.pth"), torch.rand(1, 3, 9, 7)
    al.push_to_hub(model, "me/compact")
    assert "by 2. Loading it needs `attnlayers[spandrel]`." in hub.files["me/compact/README.md"].decode()
    assert torch.equal(al.from_pretrained("me/compact")(image), model(image))
