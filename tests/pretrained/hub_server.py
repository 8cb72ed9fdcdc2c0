"""As much of the Hugging Face Hub as the real client needs, on loopback."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

COMMIT = "867e7c0ad519aba5d36b5bb4ef4a4a91781914c4"


class Hub(BaseHTTPRequestHandler):
    """``server.files`` maps ``owner/name/path`` to bytes, and ``server.private`` each repository to its flag."""

    def reply(self, content, status=200):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.server.requests.append(self.path)
        self.send_response(status)
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        files = self.server.files
        if match := re.match(r"/api/models/([^/]+/[^/?]+)", self.path):
            names = [key.removeprefix(f"{match[1]}/") for key in files if key.startswith(f"{match[1]}/")]
            siblings = [{"rfilename": name} for name in names]
            return self.reply(
                {"id": match[1], "sha": COMMIT, "private": self.server.private[match[1]], "siblings": siblings}
            )
        key = re.sub(r"/resolve/\w+", "", self.path)[1:]
        return self.reply(files[key]) if key in files else self.reply(b"", 404)

    do_HEAD = do_GET

    def do_POST(self):
        body, url = self.rfile.read(int(self.headers["Content-Length"])), f"http://{self.headers['Host']}"
        if self.path == "/api/repos/create":
            request = json.loads(body)
            repository = f"{request['organization']}/{request['name']}"
            self.server.private.setdefault(repository, request.get("private") or request.get("visibility") == "private")
            return self.reply({"url": f"{url}/{repository}"})
        if "/preupload/" in self.path:
            files = [
                {"path": file["path"], "uploadMode": "regular", "shouldIgnore": False}
                for file in json.loads(body)["files"]
            ]
            return self.reply({"files": files})
        if match := re.match(r"/api/models/(.+)/commit/", self.path):
            for file in (line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"):
                self.server.files[f"{match[1]}/{file['path']}"] = base64.b64decode(file["content"])
            return self.reply({"commitUrl": f"{url}/{match[1]}/commit/{COMMIT}", "commitOid": COMMIT})
        return self.reply({})  # the check of a card's metadata

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(folder, monkeypatch):
    """Run the server, and point the client, its token and its caches away from the real ones."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.private, server.requests = {}, {}, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {"TORCH_HOME": str(folder / "torch"), "no_proxy": "127.0.0.1", "HF_TOKEN": "test"}.items():
            monkeypatch.setenv(name, value)
        for name, value in {
            "HF_HUB_CACHE": str(folder / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        }.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
