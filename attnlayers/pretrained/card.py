"""The model card of a published model."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from torch import nn

from ..fused.stock import stock_class
from ..layers.slots import foreign_names
from ..models.adapter import as_image_model
from ..models.base import ModelWithSettings
from ..models.image_model import ImageModel, ancestors_of
from .catalogue import CATALOGUE, LICENCES, SHARE_ALIKE, Entry
from .saved import saved_config, to_json
from .sources import HUB_ID, HubFile, HubModel
from .spandrel import SpandrelModel

if TYPE_CHECKING:
    from huggingface_hub import EvalResult

    from ..analysis.scoring import Scores


def model_card(
    model: nn.Module,
    repo_id: str,
    existing: str | None = None,
    *,
    license: str | None = None,
    datasets: Sequence[str] = (),
    scores: "Mapping[str, Scores] | None" = None,
) -> str:
    """Write a card from what the model itself shows, or add to an ``existing`` one. See `push_to_hub`."""
    from huggingface_hub import ModelCardData, RepoCard

    original = _description(model, repo_id) if existing is None else existing
    card = RepoCard(original)  # unlike its subclass ModelCard, it keeps every part of an author's model-index
    before, ancestors = str(card), ancestors_of(model)
    entries = {name: CATALOGUE[name] for name in ancestors if name in CATALOGUE}
    metadata = ModelCardData(
        license=_licence(license or card.data.get("license"), entries),
        base_model=card.data.get("base_model") or _hub_ids(ancestors, repo_id) or None,
        datasets=[datasets] if isinstance(datasets, str) else list(datasets) or None,
        model_name=repo_id.rpartition("/")[2] if scores else None,
        eval_results=_results(scores) if scores else None,
    )
    for key, value in metadata.to_dict().items():
        card.data[key] = value
    for name, entry in entries.items():
        credit = f"These weights derive from the catalogue's `{name}` ({entry.author}, {entry.licence})."
        if credit not in card.text:
            card.text += f"\n{credit} {entry.teacher_terms}".rstrip() + "\n"
    return original if str(card) == before else str(card)  # formatting the metadata drops its author's comments


def _licence(chosen: str | None, ancestors: Mapping[str, Entry]) -> str | None:
    """Return the author's choice, if the ancestors allow it. Without a choice, return the strictest of theirs."""
    if not ancestors:
        return chosen
    name, entry = min(ancestors.items(), key=lambda item: LICENCES.index(item[1].licence))
    inherited = entry.licence.lower().replace(" ", "-")
    if chosen and chosen != inherited and entry.licence == SHARE_ALIKE:
        raise ValueError(f"these weights derive from {name}, so their card's license must be {inherited}, not {chosen}")
    return chosen or inherited


def _hub_ids(ancestors: list[str], repo_id: str) -> list[str]:
    """Return the other repositories that the ancestors came from. The bundled weights have none."""
    sources = (CATALOGUE[name].source for name in ancestors if name in CATALOGUE)
    names = [*ancestors, *(source.repository for source in sources if isinstance(source, HubFile | HubModel))]
    return [name for name in dict.fromkeys(names) if re.fullmatch(HUB_ID, name) and name != repo_id]


def _results(scores: "Mapping[str, Scores]") -> "list[EvalResult]":
    from huggingface_hub import EvalResult

    return [
        EvalResult(
            task_type="image-to-image",
            dataset_type=re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII),  # an identifier
            dataset_name=name,
            metric_type=metric,
            metric_value=value,
        )
        for name, score in scores.items()
        for metric, value in (("psnr", round(score.psnr, 2)), ("ssim", round(score.ssim, 4)))
    ]


def _description(model: nn.Module, repo_id: str) -> str:
    config = saved_config(model)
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
    if isinstance(model, SpandrelModel):
        needs = " Loading it needs `attnlayers[spandrel]`."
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
