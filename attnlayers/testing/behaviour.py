"""The points on what a forward pass does. Each takes the subject, and raises `Broken`."""

from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from ..randomness import seed_all
from .meter import Meter
from .search import SMALL, Broken, Sizes, blamed, for_all
from .subject import (
    SINGLE,
    Draw,
    Subject,
    expect,
    expect_close,
    expect_close_gradients,
    gradients,
    run,
    tensors_in,
    trainable,
)

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_DIMS_HINT = "If it takes only certain widths, pass them as dims=[...]."


def construction(subject: Subject) -> None:
    def holds(draw: Draw) -> None:
        subject.build(draw, perturbed=False)

    hint = f"{_DIMS_HINT} If it needs further arguments, pass them as settings={{name: [value]}}."
    for_all(subject, holds, Sizes([(1, 1)]), batches=[1], hint=hint)


def shape(subject: Subject) -> None:
    def holds(draw: Draw) -> None:
        layer, inputs = subject.build(draw), subject.inputs(draw)
        wanted, result = tuple(inputs[0].shape), layer(*inputs)
        if subject.make_inputs is None:
            expect(isinstance(result, Tensor), f"it returns a {type(result).__name__}, not a tensor")
            expect(result.shape == wanted, f"it maps the shape {wanted} to {tuple(result.shape)}")
        expect(tensors_in(result), "it returns no tensor")
        expect(all(y.isfinite().all() for y in tensors_in(result)), "its result is not finite")

    sizes = Sizes([(33, 35), (1, 9), (9, 1), (2, 3), (16, 16), (3, 131), (131, 4)], longer=140, shorter=20)
    hint = f"If it takes only sides that are multiples of n, pass multiple_of=n. {_DIMS_HINT}"
    with torch.no_grad():
        for_all(subject, holds, sizes, examples=15, batches=[1, 2, 3], hint=hint)


def inputs_unchanged(subject: Subject) -> None:
    def holds(draw: Draw) -> None:
        layer, before = subject.build(draw), subject.inputs(draw)
        for arrange, has_grad in product((_channels_first, _channels_last), (True, False)):
            inputs = [arrange(x.clone()) for x in before]
            with torch.set_grad_enabled(has_grad), suppress(RuntimeError):  # the point "layout" reports that
                layer(*inputs)
            expect_close(inputs, before, 0, "it changes its input")

    for_all(subject, holds, examples=2)


def determinism(subject: Subject) -> None:
    def holds(draw: Draw) -> None:
        layer, inputs = subject.build(draw), subject.inputs(draw)
        first = run(layer, inputs)
        expect_close(run(layer, inputs, seed=5), first, SINGLE, "in eval mode, two calls on one input differ")
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                expect_close(run(layer, inputs), first, SINGLE, f"its result changes under {mode.__name__}")

    for_all(subject, holds, examples=2)


def state(subject: Subject) -> None:
    def holds(draw: Draw) -> None:
        used, fresh = subject.build(draw), subject.build(draw, seed=4)
        with torch.inference_mode():
            run(used, subject.inputs(draw, seed=4))
        used.load_state_dict(fresh.state_dict())
        for later in (subject.sized(draw, draw.width + 1, draw.height), draw):
            inputs, fresh = subject.inputs(later), subject.build(draw, seed=4)
            found, wanted = run(used, inputs), run(fresh, inputs)
            expect_close(found, wanted, SINGLE, "a used layer differs from a new one with the same state_dict")
        expect_close_gradients(_slopes(used, inputs), _slopes(fresh, inputs), SINGLE, "depends on earlier calls")

    hint = "The layer had been called before, under inference_mode, with other weights and at another size."
    for_all(subject, holds, examples=2, hint=hint)


def _slopes(layer: nn.Module, inputs: list[Tensor]) -> dict[str, Tensor]:
    """The gradients, with zeros for values that are not finite, which have a point of their own."""
    leaves = trainable(layer, inputs)
    return {name: slope.nan_to_num(0, 0, 0) for name, slope in gradients(run(layer, inputs), leaves).items()}


def layout(subject: Subject) -> None:
    def holds(draw: Draw) -> None:
        layer, inputs, tolerance = subject.precise(draw)
        wanted = run(layer, inputs)
        for name, arrange in (("channels-last", _channels_last), ("strided", _strided)):
            seed_all(2)
            found = tensors_in(layer(*(arrange(x.clone()) for x in inputs)))
            expect_close(found, wanted, tolerance, f"its result changes for a {name} input")

    with torch.no_grad():
        for_all(subject, holds, examples=2, hint="The input was not contiguous: call reshape on it, not view.")


def _channels_first(x: Tensor) -> Tensor:
    return x.contiguous()


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


def _strided(x: Tensor) -> Tensor:
    return x.repeat_interleave(2, -1)[..., ::2]


def independence(subject: Subject) -> None:
    def holds(draw: Draw) -> None:
        layer, inputs, tolerance = subject.precise(draw)
        together = run(layer, inputs)
        for sample in (0, draw.batch - 1):
            alone = run(layer, [x[sample : sample + 1] for x in inputs])
            found = [y[sample : sample + 1] for y in together]
            expect_close(found, alone, tolerance, f"sample {sample} of a batch differs from that sample alone")

    def holds_in_training(draw: Draw) -> None:
        """With one seed and one shape, dropout drops the same values. Batch norm is meant to mix samples."""
        results = []
        for seed in (1, 4):
            layer = subject.build(draw).train()
            for part in layer.modules():
                if isinstance(part, _BATCH_NORMS):
                    part.eval()
            pairs = zip(subject.inputs(draw), subject.inputs(draw, seed), strict=True)
            results.append([y[:1] for y in run(layer, [torch.cat([x[:1], others[1:]]) for x, others in pairs])])
        expect_close(results[0], results[1], SINGLE, "in training mode, sample 0 changes with the other samples")

    with torch.no_grad():
        for_all(subject, holds, batches=[2, 3])
        for_all(subject, holds_in_training, SMALL, examples=1, batches=[2])


def settings_matter(subject: Subject) -> None:
    for name, values in subject.settings.items():
        if len(set(map(repr, values))) > 1 and not _matters(subject, name):
            reason = f"it ignores the setting {name}: {values} all give the same weights, operators and results."
            raise Broken(reason, subject.sized(Draw(subject.dims[0], subject.variations()[0], 1), 1, 1))


def _matters(subject: Subject, name: str) -> bool:
    """A setting may take effect only together with another one, or on a map that is larger than its windows."""
    for size, settings in product([(9, 6), (70, 5), (5, 70)], subject.variations()):
        base = subject.sized(Draw(subject.dims[-1], settings), *size)
        first, *others = (replace(base, settings=settings | {name: value}) for value in subject.settings[name])
        seen = _observed(subject, first)
        if any(_observed(subject, other) != seen for other in others):
            return True
    return False


def _observed(subject: Subject, draw: Draw) -> list[Any]:
    """All that a setting could change, in eval and training mode. A faster path may change only the operators."""
    with blamed(draw):
        layer, inputs = subject.build(draw), subject.inputs(draw)
        leaves = trainable(layer, inputs)
        with Meter() as meter:
            tensors = [*run(layer, inputs), *(trained := run(layer.train(), inputs))]
            tensors += [*gradients(trained, leaves).values(), *tensors_in(layer.state_dict())]
        return [meter.operators, meter.values, *(x.flatten().tolist() for x in tensors)]
