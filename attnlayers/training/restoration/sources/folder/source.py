"""What happens to a folder before the first step: settling its degradation, checking its images, and labelling them."""

import hashlib
import shutil
from pathlib import Path

import numpy as np
from accelerate.utils import broadcast_object_list

from .....analysis.scoring import Reference
from .....imaging.pixels import EIGHT_BITS, to_float, with_channels
from .....models.adapter import as_image_model
from .....models.image_model import ImageModel, ancestors_of, degradation_of
from .....pretrained.loading import from_pretrained
from .....wording import counted
from ....degradation_schemas import RealMix
from ....run import Run
from ....schemas import RestorationRecipe
from ...arguments import Folders
from ...model.trainee import Trainee
from ...validation import Sample, Validation
from .batches import Batches
from .degradation import degrade_image
from .images import Images
from .labels import Labels
from .sampling import Sampler
from .store import Store

CACHE = ".decoded-images"
LABELS = ".teacher-labels"
VALIDATION_SIDE = 512


class FolderSource:
    """The images of a run's folders, checked. Unless it ``holds_out`` some, the validation data is elsewhere."""

    def __init__(self, run: Run[RestorationRecipe], trainee: Trainee, folders: Folders, holds_out: bool) -> None:
        self.run, self.network, recipe = run, trainee.network, run.recipe
        scales = list((recipe.data.scales if folders.data else None) or [self.network.scale])
        if not set(scales) <= set(self.network.scales):
            raise ValueError(f"data.scales={scales} has a scale that the model lacks")
        teacher = _load_teacher(recipe.teacher, scales) if recipe.teacher else None
        store = Store(run.out / CACHE, self.network.in_chans, recipe.data.range)
        self.images = Images(folders, scales, store, holds_out)
        self.recipe = self._settled(recipe, degradation_of(trainee.model))
        self._check_colours()
        self._check_images()
        self.labels = None
        if teacher is not None:
            self.labels = Labels(teacher, self.network.in_chans, self.recipe, self.images, run.out / LABELS)
            run.record.ancestors += ancestors_of(teacher)

    def fingerprint(self) -> str:
        return self.images.fingerprint() + (self.labels.fingerprint if self.labels else "")

    def batches(self) -> Batches:
        accelerator = self.run.accelerator
        if self.labels:
            self._make_labels(self.labels)
        sampler = Sampler(self.images, self.recipe.seed, self.recipe.mix, self.labels)
        share = (accelerator.process_index, accelerator.num_processes)
        return Batches(sampler, self.network.in_chans, self.run.device, *share)

    def validation(self) -> Validation:
        mix, network = self.recipe.mix, self.network
        samples = centres(self.images, network.in_chans, network.scale, mix, self.recipe.data.align)
        # Version 0.4.0 scored one grey channel as if it were colour, and rounded every image to 8 bits.
        is_grey = any(each.channels == len(each.reference.image) == 1 for each in samples)
        is_deep = any(each.reference.depth != EIGHT_BITS for each in samples)
        if not (mix or is_grey or is_deep):
            return Validation(lambda: samples)
        inputs = b"".join(each.input.numpy().tobytes() for each in samples)
        marks = (b"grey" if is_grey else b"") + (b"deep" if is_deep else b"")
        return Validation(lambda: samples, hashlib.sha256(inputs + marks).hexdigest())

    def _settled(self, recipe: RestorationRecipe, earlier: dict | None) -> RestorationRecipe:
        """A recipe that names no degradation takes the set's own inputs, or else the model's ``earlier`` one."""
        images, say = self.images, self.run.reporter.say
        has_inputs = any((images.training or images.held_out).values())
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

    def _check_colours(self) -> None:
        data, mix, channels = self.recipe.data, self.recipe.mix, self.network.in_chans
        if channels in (1, 3):
            return
        if mix and (mix.jpeg or mix.webp):
            raise ValueError(f"JPEG and WebP cannot hold the model's {channels} channels; choose another degradation")
        if data.augment and (data.grey or data.flat):
            raise ValueError(f"data.grey and data.flat need grey or RGB, not {channels} channels; set them to 0")

    def _check_images(self) -> None:
        """Decode every file, and name each one that has a problem."""
        images, say, record = self.images, self.run.reporter.say, self.run.record
        sides = [f"{counted(len(images.training), 'image')} to train on"] if images.trains else []
        if images.held_out is images.training:
            sides.append("which also validate")
        elif images.validates:
            sides.append(f"{counted(len(images.held_out), 'image')} to validate on")
        say(f"Checking {', '.join(sides)}")
        with self.run.accelerator.main_process_first():
            skipped = images.check(self.recipe.largest_patch, self.recipe.data.skip_small)
            if images.problems:
                *others, last = dict.fromkeys(images.problems)
                for problem in others:
                    say(problem)
                raise ValueError(f"{last} (and the {len(others)} above)" if others else last)
        if skipped:
            say(f"Skipping {counted(skipped, 'image')} smaller than a patch")
        began_with_all = record.step and images.fingerprint() in record.images  # as runs did up to version 0.4.0
        if not began_with_all and (copies := images.drop_copies()):
            say(f"Not training on {counted(copies, 'file')} identical to a validation image")

    def _make_labels(self, labels: Labels) -> None:
        """Have the teacher label what it has not labelled yet. The processes share the work."""
        accelerator, reporter = self.run.accelerator, self.run.reporter
        if labels.too_small:
            reporter.say(f"Skipping {counted(labels.too_small, 'input')} for the teacher, smaller than a patch")
        missing = broadcast_object_list([labels.missing()])[0]
        reporter.say(f"The teacher labels {counted(len(labels.sources), 'input')}, with {len(missing)} left to do")
        labels.teacher.to(self.run.device)
        for source in reporter.track(missing[accelerator.process_index :: accelerator.num_processes], "labelling"):
            labels.make(source)
        labels.teacher.cpu()
        accelerator.wait_for_everyone()


def delete_caches(out: Path) -> None:
    for cache in (CACHE, LABELS):
        shutil.rmtree(out / cache, ignore_errors=True)


def centres(images: Images, channels: int, scale: int, mix: RealMix | None = None, align: int = 1) -> list[Sample]:
    """The input and the original of each validation image's centre, at most 512 pixels a side."""
    samples, store = [], images.store
    for index, (path, inputs) in enumerate(images.held_out.items()):
        original, depth = store.pixels(path), store.depth(path)
        rows, columns = (_centre(length // scale, VALIDATION_SIDE // scale, align) for length in original.shape[:2])
        crop = original[rows.start * scale : rows.stop * scale, columns.start * scale : columns.stop * scale]
        truth = to_float(crop, range=store.range)
        if scale in inputs and mix is None:
            image = with_channels(to_float(store.pixels(inputs[scale])[rows, columns], range=store.range), channels)
        else:
            image = degrade_image(with_channels(truth, channels), scale, mix, np.random.default_rng(index), depth)
        samples.append(Sample(image, Reference(str(path), truth, depth, border=scale, rgb=False), channels))
    return samples


def _centre(length: int, most: int, align: int) -> slice:
    start = max(length - most, 0) // 2 // align * align
    return slice(start, min(start + most, length))


def _load_teacher(name: str, scales: list[int]) -> ImageModel:
    if len(scales) > 1:
        raise ValueError(f"a teacher has one scale, so it cannot label for data.scales={scales}")
    return as_image_model(from_pretrained(name, scale=scales[0]), name)
