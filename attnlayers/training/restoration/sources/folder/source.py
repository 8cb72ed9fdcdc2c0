"""What happens before a run's first step: settling its degradation, checking its images, and labelling them."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list

from .....models.adapter import as_image_model
from .....models.image_model import ImageModel
from .....pretrained.loading import from_pretrained
from .....wording import counted
from ....progress import Reporter
from ....schemas import RestorationRecipe
from .images import Images
from .labels import Labels


def load_teacher(name: str, scales: list[int]) -> ImageModel:
    if len(scales) > 1:
        raise ValueError(f"a teacher has one scale, so it cannot label for data.scales={scales}")
    return as_image_model(from_pretrained(name, scale=scales[0]), name)


def settle_degradation(
    recipe: RestorationRecipe, earlier: dict[str, Any] | None, images: Images, say: Callable[[str], object]
) -> RestorationRecipe:
    """A recipe that names no degradation takes the set's own inputs, or else the model's ``earlier`` one."""
    has_inputs = any(images.training.values())
    recipe = recipe.settled(earlier, inherit=not has_inputs)
    lacks_inputs = not all(1 in each for each in (images.training | images.held_out).values())
    if 1 in images.scales and recipe.mix is None and lacks_inputs and not images.problems:
        raise ValueError(
            "at scale 1 the bicubic degradation leaves an image as it is, so there is nothing to learn; add "
            "--set data.degradation=real, noise or jpeg, or name the degraded images with --inputs"
        )
    made_by = f"the {recipe.data.degradation} degradation" if recipe.mix else "MATLAB's bicubic"
    for line in dict.fromkeys(line for each in images.sets for line in each.describe(made_by)):
        say(line)
    if recipe.mix and has_inputs:
        say(f"The recipe asks for {made_by}, which makes every input, so those of the set are not used")
    return recipe


def check_images(images: Images, recipe: RestorationRecipe, accelerator: Accelerator, reporter: Reporter) -> None:
    """Decode every file, and name each one that has a problem."""
    apart = (
        "which also validate" if images.held_out is images.training else f"and {len(images.held_out)} to validate on"
    )
    reporter.say(f"Checking {counted(len(images.training), 'image')} to train on, {apart}")
    with accelerator.main_process_first():
        skipped = images.check(recipe.largest_patch, recipe.data.skip_small)
        if images.problems:
            *others, last = dict.fromkeys(images.problems)
            for problem in others:
                reporter.say(problem)
            raise ValueError(f"{last} (and the {len(others)} above)" if others else last)
    if skipped:
        reporter.say(f"Skipping {counted(skipped, 'image')} smaller than a patch")


def make_labels(labels: Labels, accelerator: Accelerator, device: torch.device, reporter: Reporter) -> None:
    """Have the teacher label what it has not labelled yet. The processes share the work."""
    if labels.too_small:
        reporter.say(f"Skipping {counted(labels.too_small, 'input')} for the teacher, smaller than a patch")
    missing = broadcast_object_list([labels.missing()])[0]
    reporter.say(f"The teacher labels {counted(len(labels.sources), 'input')}, with {len(missing)} left to do")
    labels.teacher.to(device)
    for source in reporter.track(missing[accelerator.process_index :: accelerator.num_processes], "labelling"):
        labels.make(source)
    labels.teacher.cpu()
    accelerator.wait_for_everyone()
