"""Where catalogue weights live. Each source gives a local path, whose SHA-256 it has checked."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.request import urlopen

from ..storage import atomic, sha256

HUB_ID = r"\w[\w.-]*/\w[\w.-]*"
SILENCE_SECONDS = 30  # how long a server may send nothing before its download is given up


@dataclass(frozen=True)
class Bundled:
    """A saved model inside the package."""

    name: str

    def __str__(self) -> str:
        return "bundled"

    def fetch(self, expected: str) -> Path:
        folder = Path(__file__).parent / "weights" / self.name
        if sha256(folder / "model.safetensors") != expected:
            raise ValueError(f"{folder / 'model.safetensors'}: is damaged; reinstall attnlayers")
        return folder


@dataclass(frozen=True)
class HubFile:
    """A file at one commit of a Hugging Face repository. Once cached, it needs no network."""

    repository: str
    revision: str
    filename: str

    def __str__(self) -> str:
        return f"huggingface.co/{self.repository}"

    def fetch(self, expected: str) -> Path:
        from huggingface_hub import hf_hub_download

        with hub_errors(f"cannot download {self.filename} from {self}"):
            path = Path(hf_hub_download(self.repository, self.filename, revision=self.revision))
        _check_download(path, expected, self)
        return path


@dataclass(frozen=True)
class HubModel:
    """A saved model in a Hugging Face repository."""

    repository: str
    revision: str | None

    def __str__(self) -> str:
        return f"huggingface.co/{self.repository}"

    def fetch(self, expected: str | None = None) -> Path:
        from huggingface_hub import hf_hub_download

        with hub_errors(f"cannot download {self}"):
            folder = Path(hf_hub_download(self.repository, "config.json", revision=self.revision)).parent
            # The cache names the folder after its commit, so both files come from that one.
            weights = Path(hf_hub_download(self.repository, "model.safetensors", revision=folder.name))
        if expected is not None:
            _check_download(weights, expected, self)
        return folder


@dataclass(frozen=True)
class WebFile:
    """A file at a fixed address, cached in torch's hub folder."""

    url: str

    def __str__(self) -> str:
        return "/".join(self.url.split("/")[2:5])

    def fetch(self, expected: str) -> Path:
        path = _cache() / f"{expected[:16]}-{self.url.rpartition('/')[2]}"
        if not path.exists():
            from huggingface_hub import constants

            if constants.HF_HUB_OFFLINE:
                raise OSError(f"cannot download {self.url} while HF_HUB_OFFLINE is set; unset it, or save it as {path}")
            with (
                hub_errors(f"cannot download {self.url}"),
                urlopen(self.url, timeout=SILENCE_SECONDS) as response,
                atomic(path) as partial,
                partial.open("wb") as file,
            ):
                shutil.copyfileobj(response, file)
        _check_download(path, expected, self)
        return path


@dataclass(frozen=True)
class ManualFile:
    """A file that the user downloads from a page, such as Google Drive's, into torch's hub folder."""

    page: str
    filename: str

    def __str__(self) -> str:
        return f"{self.page.split('/')[2]}, by hand"

    def fetch(self, expected: str) -> Path:
        path = _cache() / self.filename
        if not path.is_file():
            raise FileNotFoundError(f"these weights need a browser: download {self.page} and save it as {path}")
        if sha256(path) != expected:  # the user put it there, so it is not ours to delete
            raise ValueError(f"{path}: is damaged or another file (wrong SHA-256); download {self.page} again")
        return path


def _cache() -> Path:
    from torch.hub import get_dir

    return Path(get_dir()) / "attnlayers"


@contextmanager
def hub_errors(failure: str) -> Iterator[None]:
    """Turn any failure of a download or an upload into an OSError of one line. HTTP errors share no base class."""
    try:
        yield
    except Exception as error:
        raise OSError(f"{failure}: {' '.join(str(error).split())}") from error


def _check_download(path: Path, expected: str, source: object) -> None:
    if sha256(path) != expected:
        path.resolve().unlink()  # the Hub's cache holds links
        path.unlink(missing_ok=True)
        raise ValueError(f"{path.name} from {source} is damaged (wrong SHA-256) and was deleted; try again")
