"""Publishing to the Hugging Face Hub."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn

from ..torch_private import uncompiled
from .card import model_card
from .saved import CONFIG, WEIGHTS, save_pretrained
from .sources import hub_errors

if TYPE_CHECKING:
    from ..analysis.scoring import Scores

CARD = "README.md"


def push_to_hub(
    model: nn.Module,
    repo_id: str,
    *,
    private: bool = True,
    overwrite: bool = False,
    token: str | None = None,
    license: str | None = None,
    datasets: Sequence[str] = (),
    scores: "Mapping[str, Scores] | None" = None,
) -> str:
    """Upload a model's weights, config and model card in one commit.

    The card names the weights that the model derives from, and takes over their licence. A card that the repository
    already has is kept, and only added to. `from_pretrained` loads the result by ``repo_id``.

    Args:
        model: One of this package's models, one from `register_model`, or one that was loaded through spandrel.
        repo_id: ``owner/name``. The repository is created if need be.
        private: Whether the repository is private. If it exists with the other visibility, nothing is uploaded.
        overwrite: Replace a model that the repository already has. Otherwise nothing is uploaded to it.
        token: Left out, the one from ``hf auth login`` or ``HF_TOKEN``.
        license: The Hub's name for the weights' licence, such as ``"mit"``.
        datasets: The Hub ids or the names of the training sets.
        scores: Results of `evaluate` by the name of their set, for the card's ``model-index``.

    Returns:
        The hash of the new commit.

    Raises:
        ValueError: If the model's class is not registered, ``repo_id`` is not of the form ``owner/name``, or the
            weights must stay under another licence.
        OSError: If the upload fails, or is refused because of ``private``, ``overwrite`` or an existing card.
    """

    def card(existing: str | None) -> str:
        return model_card(uncompiled(model), repo_id, existing, license=license, datasets=datasets, scores=scores)

    with tempfile.TemporaryDirectory() as temporary:
        save_pretrained(model, temporary)
        Path(temporary, CARD).write_text(card(None), encoding="utf-8")
        return upload(Path(temporary), repo_id, private=private, overwrite=overwrite, token=token, amend_card=card)


def upload(
    folder: Path,
    repo_id: str,
    *,
    private: bool,
    overwrite: bool,
    token: str | None = None,
    amend_card: Callable[[str], str] | None = None,
) -> str:
    """Commit a saved model and its card. ``amend_card`` makes the card from the repository's own, if that has one."""
    from huggingface_hub import CommitOperationAdd, HfApi

    if repo_id.count("/") != 1:
        raise ValueError(f"a Hub id has the form owner/name, not {repo_id!r}")
    api = HfApi(token=token)
    with hub_errors(f"cannot publish {repo_id}"):
        api.create_repo(repo_id, private=private, exist_ok=True)  # which never changes an existing one's visibility
        info = api.model_info(repo_id)
        if private and not info.private:
            raise ValueError("it exists and is public; pass --public, or private=False in Python")
        if info.private and not private:  # opening it would also publish its other files and its history
            raise ValueError("it exists and is private; change that in its settings on the Hub, or publish privately")
        present = {file.rfilename for file in info.siblings or []}
        files: dict[str, Path | bytes] = {name: folder / name for name in (CONFIG, WEIGHTS, CARD)}
        taken = sorted(present.intersection([CONFIG, WEIGHTS] if amend_card else files))
        if taken and not overwrite:
            raise ValueError(f"it already has {' and '.join(taken)}; pass --overwrite, or overwrite=True in Python")
        if amend_card and CARD in present:
            existing = Path(api.hf_hub_download(repo_id, CARD, revision=info.sha)).read_bytes()
            files[CARD] = amend_card(existing.decode("utf-8-sig")).encode()
        additions = [CommitOperationAdd(name, content) for name, content in files.items()]
        # Naming the parent makes the commit fail if someone else has uploaded since the check.
        return api.create_commit(
            repo_id, additions, commit_message="Upload with attnlayers", parent_commit=info.sha
        ).oid
