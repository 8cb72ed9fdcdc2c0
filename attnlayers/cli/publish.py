"""``attnlayers publish``."""

from typing import Annotated

from typer import Argument, Option

from ..pretrained.catalogue import CATALOGUE
from ..pretrained.sources import Bundled
from ..terminal import plain
from .options import MODEL_HELP


def publish(
    model: Annotated[str, Argument(help=f"{MODEL_HELP} Or bundled, for all the weights in the package.")],
    target: Annotated[str, Argument(metavar="OWNER/NAME", help="The Hub id; with bundled, the owner alone.")],
    private: Annotated[bool, Option("--private/--public", help="Whether only you may see the repository.")] = True,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a model that the repository has.")] = False,
) -> None:
    """Upload a model, with a card, to the Hugging Face Hub."""
    from ..pretrained.hub import push_to_hub, upload
    from ..pretrained.loading import from_pretrained

    audience = "privately" if private else "for everyone"
    if model != "bundled":
        commit = push_to_hub(from_pretrained(model), target, private=private, overwrite=overwrite)
        print(plain(f"Published {target} at {commit}, {audience}"))
        return
    for name, entry in CATALOGUE.items():
        if isinstance(entry.source, Bundled):  # file for file, so that the catalogue's hash still holds
            folder, repository = entry.source.fetch(entry.sha256), f"{target}/{name}"
            commit = upload(folder, repository, private=private, overwrite=overwrite, token=None, replace_card=True)
            print(plain(f"Published {repository} at {commit}, {audience}"))
