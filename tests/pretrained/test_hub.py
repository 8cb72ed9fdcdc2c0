"""Catalogue downloads, with the real clients, from a server on loopback."""

import hashlib
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

import attnlayers as al
from attnlayers.pretrained.catalogue import CATALOGUE
from attnlayers.pretrained.official.checkpoints import export_official
from attnlayers.pretrained.sources import WebFile

from ..helpers import small

REVISION = "867e7c0ad519aba5d36b5bb4ef4a4a91781914c4"


class Files(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        found = self.server.content is not None
        self.send_response(200 if found else 404)
        if found:
            self.send_header("ETag", f'"{hashlib.sha256(self.server.content).hexdigest()}"')
            self.send_header("X-Repo-Commit", REVISION)
        self.send_header("Content-Length", str(len(self.server.content or b"")))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.server.content or b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture(params=["hub", "web"])
def server(request, tmp_path, monkeypatch):
    """Serves a small HAT as the catalogue's ``hat-s-x4``."""
    export_official(small("hat-x4"), tmp_path / "hat.pth")
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.content, server.requests = (tmp_path / "hat.pth").read_bytes(), []
        url = f"http://127.0.0.1:{server.server_port}"
        entry = replace(CATALOGUE["hat-s-x4"], sha256=hashlib.sha256(server.content).hexdigest())
        if request.param == "web":
            entry = replace(entry, source=WebFile(f"{url}/{entry.source.revision}/HAT/HAT-S_SRx4.pth"))
        monkeypatch.setitem(CATALOGUE, "hat-s-x4", entry)
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_the_pinned_revision_is_downloaded_once(server):
    assert al.from_pretrained("hat-s-x4").scale == 4
    assert server.requests[-1].endswith(f"/{REVISION}/HAT/HAT-S_SRx4.pth")
    server.requests.clear()
    assert al.from_pretrained("hat-s-x4").scale == 4
    assert server.requests == []


def test_a_damaged_download_is_refused_and_not_kept(server):
    good, server.content = server.content, server.content[:-1] + b"x"
    with pytest.raises(ValueError, match="wrong SHA-256"):
        al.from_pretrained("hat-s-x4")
    server.content = good
    assert al.from_pretrained("hat-s-x4").scale == 4


def test_a_failed_download_is_one_line(server):
    server.content = None
    with pytest.raises(OSError, match=r"^cannot download .*HAT-S_SRx4\.pth.*\Z"):
        al.from_pretrained("hat-s-x4")


def test_the_carn_entries_pin_the_official_file(data, monkeypatch):
    monkeypatch.setattr(WebFile, "fetch", lambda self, expected: data / "weights/carn_m.pth")
    for scale in (2, 3, 4):
        assert al.from_pretrained(f"carn-m-x{scale}").scale == scale
        assert (
            CATALOGUE[f"carn-m-x{scale}"].sha256
            == hashlib.sha256((data / "weights/carn_m.pth").read_bytes()).hexdigest()
        )
