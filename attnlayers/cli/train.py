"""``attnlayers train``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..extras import require
from .options import Device, advising_on_memory


def train(
    recipe: Annotated[str, Argument(help="A TOML file, or a shipped recipe such as mlaan/x4.")],
    data: Annotated[Path, Option(help="A folder of originals or a set of pairs; for lagan, one image.")],
    out: Annotated[Path, Option(help="The run's folder. The result is OUT/model.")],
    inputs: Annotated[Path | None, Option(help="The folder of DATA's low-resolution inputs, or none.")] = None,
    val: Annotated[Path | None, Option(help="Images to validate on. By default a few of DATA are held out.")] = None,
    val_inputs: Annotated[Path | None, Option(help="The folder of VAL's low-resolution inputs.")] = None,
    unpaired: Annotated[
        Path | None, Option(help="Further inputs that have no original, for the recipe's teacher to label.")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Change a key of the recipe, as in steps=500."),
    ] = None,
    force_resume: Annotated[
        bool, Option("--force-resume", help="Resume the run in OUT although the weights of its init have changed.")
    ] = False,
    device: Device = "auto",
) -> None:
    """Train a model from a recipe. The same command resumes an interrupted run."""
    require("train", "training")
    from ..training.overrides import parse_overrides
    from ..training.recipe import load_recipe

    changes = parse_overrides(overrides or [])
    loaded = load_recipe(recipe, changes)  # so that a mistake in it is reported before the slow imports

    from ..training.api import train
    from ..training.schemas import GanRecipe

    if isinstance(loaded, GanRecipe):
        advice = "lower pyramid.max_side or settings.dim with --set"
    else:
        advice = "add --set accumulate=4 or --set checkpointing=true"
    with advising_on_memory(advice):
        train(
            recipe,
            data,
            out,
            overrides=changes,
            inputs=inputs,
            val=val,
            val_inputs=val_inputs,
            unpaired=unpaired,
            force_resume=force_resume,
            device=device,
        )
