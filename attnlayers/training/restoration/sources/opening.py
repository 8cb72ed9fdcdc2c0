"""From the caller's folders and Datasets to a source of batches and a validation."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from ....imaging.datasets import NO_INPUTS
from ....imaging.items import in_order
from ....wording import counted
from ...run import Run
from ...schemas import RestorationRecipe
from ..arguments import Folders, Own
from ..model.trainee import Trainee
from ..validation import Validation
from .dataset import TITLE, VALIDATION_TITLE, DatasetBatches, digest, validation_on
from .folder.source import FolderSource
from .source import Source, held_out


class RunData(NamedTuple):
    recipe: RestorationRecipe  # with its degradation settled
    source: Callable[[], Source]  # this can be slow, so a finished run does not call it
    validation: Validation
    target_channels: int
    fingerprint: str
    degradation: dict[str, Any] | None  # for the saved model to record


def check_arguments(recipe: RestorationRecipe, folders: Folders, own: Own, out: Path) -> None:
    """Refuse what cannot work together, before anything is read or written."""
    if own.dataset is not None and (folders.inputs or folders.unpaired):
        raise ValueError("inputs and unpaired have no effect on a Dataset, whose items are used as they are")
    if own.dataset is not None and recipe.teacher:
        raise ValueError("a teacher labels folders and not Datasets; override the recipe's teacher with None")
    if isinstance(own.dataset, IterableDataset) and own.validation_dataset is None and not folders.validation:
        raise ValueError("no items can be held out of an IterableDataset, so it needs val")
    if folders.unpaired and recipe.teacher is None:
        raise ValueError("--unpaired needs a teacher to label those images; add --set teacher=MODEL")
    if folders.validation_inputs and not folders.validation:
        raise ValueError("--val-inputs needs the folder of their originals as --val")
    if {folders.inputs, folders.validation_inputs} - {None, NO_INPUTS} and recipe.mix:
        raise ValueError("the recipe's data.degradation makes the inputs itself; leave out either it or --inputs")
    if any(out.resolve().is_relative_to(folder.resolve()) for folder in folders if folder):
        raise ValueError(f"{out}: the run's folder must be outside the images' folder, or its pictures would be read")


def open_data(run: Run[RestorationRecipe], trainee: Trainee, folders: Folders, own: Own) -> RunData:
    """The training data and the validation data may each be a folder or a Dataset."""
    recipe, fingerprint, validation = run.recipe, "", None
    for role, title, dataset in (("data", TITLE, own.dataset), ("val", VALIDATION_TITLE, own.validation_dataset)):
        if dataset is not None:
            fingerprint += f"{role}={'stream' if isinstance(dataset, IterableDataset) else len(dataset)} "
            run.check_origin(role, digest(dataset, title))
    if own.validation_dataset is not None:
        validation = validation_on(own.validation_dataset, VALIDATION_TITLE)

    if folders.data or folders.validation:
        folder = FolderSource(run, trainee, folders, holds_out=validation is None)
        recipe, fingerprint = folder.recipe, fingerprint + folder.fingerprint()
        validation = validation or folder.validation()
        if own.dataset is None:
            channels = trainee.network.in_chans
            return RunData(recipe, folder.batches, validation, channels, fingerprint, recipe.degradation)

    held: list[int] = []
    if validation is None:
        held = held_out(len(own.dataset))
        validation = validation_on(own.dataset, TITLE, held or None)
        apart = f"and {len(held)} to validate on" if held else "which also validate"
        run.reporter.say(f"The Dataset has {counted(len(own.dataset) - len(held), 'item')} to train on, {apart}")
    share = (run.accelerator.process_index, run.accelerator.num_processes)
    source = DatasetBatches(own.dataset, held, recipe, run.device, *share)
    channels = len(next(in_order(own.dataset, TITLE)).target)
    return RunData(recipe.settled(None), lambda: source, validation, channels, fingerprint, None)
