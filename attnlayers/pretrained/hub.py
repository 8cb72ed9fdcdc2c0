"""Publishing to the Hugging Face Hub."""

import json
import tempfile
from pathlib import Path

from torch import nn

from ..fused.stock import stock_class
from ..layers.slots import foreign_names
from ..models.adapter import as_image_model
from ..models.base import ModelWithSettings
from ..models.image_model import ImageModel
from ..torch_private import uncompiled
from .saved import CONFIG, WEIGHTS, config_of, save_pretrained, to_json
from .sources import hub_errors

CARD = "README.md"


def push_to_hub(
    model: nn.Module, repo_id: str, *, private: bool = True, overwrite: bool = False, token: str | None = None
) -> str:
    """Upload a model's weights, config and model card in one commit.

    A card that the repository already has is kept. `from_pretrained` loads the result by ``repo_id``.

    Args:
        model: One of this package's models, or one from `register_model`.
        repo_id: ``owner/name``. The repository is created if need be.
        private: Create it as private; if it exists and is public, nothing is uploaded. Pass False to publish openly.
        overwrite: Replace a model that the repository already has. Otherwise nothing is uploaded to it.
        token: Left out, the one from ``hf auth login`` or ``HF_TOKEN``.

    Returns:
        The hash of the new commit.

    Raises:
        ValueError: If the model's class is not registered, or ``repo_id`` is not of the form ``owner/name``.
        OSError: If the upload fails, or is refused because of ``private`` or ``overwrite``.
    """
    with tempfile.TemporaryDirectory() as temporary:
        save_pretrained(model, temporary)
        card = model_card(uncompiled(model), repo_id)
        Path(temporary, CARD).write_text(card, encoding="utf-8")
        return upload(Path(temporary), repo_id, private=private, overwrite=overwrite, token=token, replace_card=False)


def upload(folder: Path, repo_id: str, *, private: bool, overwrite: bool, token: str | None, replace_card: bool) -> str:
    from huggingface_hub import CommitOperationAdd, HfApi

    if repo_id.count("/") != 1:
        raise ValueError(f"a Hub id has the form owner/name, not {repo_id!r}")
    api = HfApi(token=token)
    with hub_errors(f"cannot publish {repo_id}"):
        api.create_repo(repo_id, private=private, exist_ok=True)
        info = api.model_info(repo_id)
        if private and not info.private:
            raise ValueError("it exists and is public; pass --public, or private=False in Python")
        present = {file.rfilename for file in info.siblings or []}
        names = [CONFIG, WEIGHTS] if CARD in present and not replace_card else [CONFIG, WEIGHTS, CARD]
        if (taken := sorted(present.intersection(names))) and not overwrite:
            raise ValueError(f"it already has {' and '.join(taken)}; pass --overwrite, or overwrite=True in Python")
        additions = [CommitOperationAdd(name, folder / name) for name in names]
        # Naming the parent makes the commit fail if someone else has uploaded since the check.
        return api.create_commit(
            repo_id, additions, commit_message="Upload with attnlayers", parent_commit=info.sha
        ).oid


def model_card(model: nn.Module, repo_id: str) -> str:
    """Write a card from what the model itself shows. Its author has to add the training, scores and licence."""
    config = config_of(model)
    if isinstance(model, ImageModel) or not isinstance(model, ModelWithSettings):
        network = as_image_model(model)
        title, task, tag = f"{config['architecture']} x{network.scale}", "image-to-image", "super-resolution"
        purpose = f"enlarges {network.in_chans}-channel images by {network.scale}"
        usage = "result = al.upscale(net, image)  # a tensor, a NumPy array or a PIL image"
    else:
        title, task, tag = config["architecture"], "unconditional-image-generation", "single-image-gan"
        purpose = f"draws {model.in_chans}-channel images like the one that it learned from"
        usage = "images = net.sample(4, seed=0)"
    is_ours = stock_class(model).__module__.startswith("attnlayers.")
    names = foreign_names(config["settings"]) if is_ours else [config["architecture"]]
    needs = f" Loading it needs the code that registers `{'` and `'.join(names)}`." if names else ""
    return f"""---
library_name: attnlayers
pipeline_tag: {task}
tags:
- {tag}
---

# {title}

A network of {sum(p.numel() for p in model.parameters()):,} parameters that {purpose}.{needs}

```python
import attnlayers as al

net = al.from_pretrained({json.dumps(repo_id)})
{usage}
```

## Settings

```json
{to_json(config["settings"])}
```
"""
