"""``attnlayers publish``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..pretrained.catalogue import CATALOGUE
from ..pretrained.sources import Bundled
from ..terminal import plain
from .options import MODEL_HELP, Device, load_image_model


def publish(
    model: Annotated[str, Argument(help=f"{MODEL_HELP} Or bundled, for all the weights in the package.")],
    target: Annotated[str, Argument(metavar="OWNER/NAME", help="The Hub id; with bundled, the owner alone.")],
    private: Annotated[bool, Option("--private/--public", help="Whether only you may see the repository.")] = True,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a model that the repository has.")] = False,
    license: Annotated[str | None, Option(help="Such as mit. Left out, that of the starting weights.")] = None,
    datasets: Annotated[list[str] | None, Option("--dataset", help="A training set's Hub id or name.")] = None,
    folders: Annotated[list[Path] | None, Option("--eval", help="A set to score the model on, for its card.")] = None,
    device: Device = "auto",
) -> None:
    """Upload a model, with a card, to the Hugging Face Hub."""
    from ..analysis.evaluation import evaluate
    from ..pretrained.hub import push_to_hub, upload
    from ..pretrained.loading import from_pretrained

    audience = "privately" if private else "for everyone"
    if model != "bundled":
        sets = {folder.resolve().name: folder for folder in folders or []}
        if len(sets) < len(folders or []):
            raise ValueError("the card names each --eval set by its folder, so their names must differ")
        scores = {name: evaluate(load_image_model(model, device), folder) for name, folder in sets.items()}
        commit = push_to_hub(
            from_pretrained(model),
            target,
            private=private,
            overwrite=overwrite,
            license=license,
            datasets=datasets or [],
            scores=scores,
        )
        print(plain(f"Published {target} at {commit}, {audience}"))
        return
    if license or datasets or folders:
        raise ValueError("the bundled weights have their own cards; leave out --license, --dataset and --eval")
    for name, entry in CATALOGUE.items():
        if isinstance(entry.source, Bundled):  # file for file, so that the catalogue's hash still holds
            folder, repository = entry.source.fetch(entry.sha256), f"{target}/{name}"
            commit = upload(folder, repository, private=private, overwrite=overwrite)
            print(plain(f"Published {repository} at {commit}, {audience}"))
