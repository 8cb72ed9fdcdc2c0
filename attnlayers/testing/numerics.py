"""The points on a layer's numbers: its oracle, its gradients and its precision."""

import torch
from torch import Tensor, nn

from ..ops import attention_backend
from .search import SMALL, Broken, blamed, for_all, summary
from .subject import (
    SINGLE,
    Draw,
    Subject,
    Unmet,
    cast,
    expect,
    expect_close,
    expect_close_gradients,
    gradients,
    projection,
    run,
    trainable,
)

_TRIES_FOR_A_GRADIENT = 12  # a narrow ReLU is dead for about half of all seeds
_STEPS = (1e-6, 1e-8, 1e-4, 1e-3)  # a small step avoids kinks, and a large one outweighs rounding in float32
_SLOPE_TOLERANCE = 0.01
_AUTOCAST_TOLERANCE = 0.1


def oracle(subject: Subject) -> None:
    if (plain := subject.oracle) is None:
        return

    def holds(draw: Draw) -> None:
        layer, inputs, tolerance = subject.precise(draw)
        leaves = trainable(layer, inputs)
        named = dict(layer.named_parameters(remove_duplicate=False)) | dict(layer.named_buffers(remove_duplicate=False))
        weights = dict(zip(named, cast(named.values(), torch.float64), strict=True))
        try:
            wanted = run(lambda *given: plain(weights, *given, **draw.settings), cast(inputs, torch.float64))
        except Exception as error:
            reason = f"oracle(parameters, x, **settings) raises {summary(error)}. The parameters are {_shapes(named)}"
            raise Unmet(reason) from error
        found = run(layer, inputs)
        expect_close(found, wanted, tolerance, "its result differs from the oracle's")
        if any(y.requires_grad for y in wanted):  # an oracle may be written in NumPy
            slopes = gradients(found, leaves), gradients(wanted, leaves)
            expect_close_gradients(*slopes, tolerance, "differs from the oracle's")
        with torch.no_grad():
            with attention_backend("reference"):  # which tracers record
                expect_close(run(layer, inputs), wanted, tolerance, "the reference backend differs from the oracle")
            single = run(layer.float(), cast(inputs, torch.float32))  # which the kernels take
            expect_close(single, wanted, SINGLE, "in float32, its result differs from the oracle's")

    for_all(subject, holds, examples=10, thorough=True)


def _shapes(named: dict[str, Tensor]) -> str:
    return ", ".join(f"{name} {tuple(x.shape)}" for name, x in named.items()) or "none"


def gradients_arrive(subject: Subject) -> None:
    def untrained(draw: Draw, seed: int = 0) -> set[str]:
        """The parameters whose gradient is zero."""
        layer, inputs = subject.build(draw, seed), subject.inputs(draw, seed + 1)
        leaves, zero = trainable(layer, inputs), set[str]()
        for is_training in (False, True):
            loss = projection(run(layer.train(is_training), inputs))
            expect(loss.requires_grad, "its result has no gradient")
            loss.backward()
        for name, leaf in leaves.items():
            if isinstance(leaf, nn.Parameter):
                expect(leaf.grad is not None, f"the parameter {name} gets no gradient")
            if leaf.grad is not None:
                expect(leaf.grad.isfinite().all(), f"the gradient of {name} is not finite")
                if isinstance(leaf, nn.Parameter) and not leaf.grad.any():
                    zero.add(name)
        return zero

    def holds(draw: Draw) -> None:
        untrained(draw)

    for_all(subject, holds, SMALL, examples=2, batches=[2])
    draw = subject.usual()
    with blamed(draw):
        zero = untrained(draw)
        for seed in range(1, _TRIES_FOR_A_GRADIENT):
            zero = zero and zero & untrained(draw, seed)
    if zero:
        raise Broken(f"the gradient of {', '.join(sorted(zero))} is always zero.", draw)


def derivatives(subject: Subject) -> None:
    def holds(draw: Draw) -> None:
        layer, inputs, _ = subject.precise(draw)
        leaves = trainable(layer, inputs)
        slopes = gradients(run(layer, inputs), leaves)
        expect(all(slope.isfinite().all() for slope in slopes.values()), "its gradients are not finite")
        least = max(slope.norm().item() for slope in slopes.values()) / 20
        parameters = [name for name, leaf in leaves.items() if isinstance(leaf, nn.Parameter)]
        for what, names in (("inputs", [name for name in leaves if name not in parameters]), ("weights", parameters)):
            moves = [(leaves[name], torch.randn_like(leaves[name])) for name in names]
            claimed = sum(
                (slopes[name].conj() * move).real.sum().item() for name, (_, move) in zip(names, moves, strict=True)
            )
            usual = max(sum(slopes[name].norm().item() ** 2 for name in names) ** 0.5, least)  # of such a slope
            measured = (_finite_difference(layer, inputs, moves, step) for step in _STEPS)
            agrees = any(abs(slope - claimed) <= _SLOPE_TOLERANCE * usual for slope in measured)
            expect(agrees, f"the gradient of its {what} disagrees with finite differences")

    for_all(subject, holds, examples=2)


@torch.no_grad()
def _finite_difference(
    layer: nn.Module, inputs: list[Tensor], moves: list[tuple[Tensor, Tensor]], step: float
) -> float:
    """The slope of the loss when each tensor of ``moves`` goes in the direction beside it."""
    starts, losses = [leaf.clone() for leaf, _ in moves], []
    for distance in (step, -step, 0):
        for (leaf, direction), start in zip(moves, starts, strict=True):
            leaf.copy_(start + distance * direction)
        if distance:
            losses.append(projection(run(layer, inputs)).item())
    return (losses[0] - losses[1]) / (2 * step)


def dtypes(subject: Subject) -> None:
    casts = {torch.float64: nn.Module.double, torch.bfloat16: nn.Module.bfloat16, torch.float16: nn.Module.half}

    def holds(draw: Draw) -> None:
        layer, inputs = subject.build(draw, perturbed=False), subject.inputs(draw)
        run(layer, inputs)
        for dtype, convert in casts.items():
            try:
                outputs = run(convert(layer), cast(inputs, dtype))
            except Exception as error:
                raise Unmet(f"after .to({dtype}), it raises {summary(error)}") from error
            expect(outputs[0].dtype == dtype, f"after .to({dtype}), it returns {outputs[0].dtype}")
            expect(all(y.isfinite().all() for y in outputs), f"after .to({dtype}), its result is not finite")

    with torch.no_grad():
        for_all(subject, holds, SMALL, examples=1, batches=[1])


def autocast(subject: Subject) -> None:
    draw = subject.usual()
    with blamed(draw, "It ran under autocast to bfloat16."):
        layer, inputs = subject.build(draw, perturbed=False), subject.inputs(draw)
        leaves, exact = trainable(layer, inputs), run(layer, inputs)
        with torch.autocast("cpu", torch.bfloat16):
            rough = run(layer, inputs)
        for y, z in zip(exact, rough, strict=True):
            error, norm = (y - z).double().norm(), y.double().norm()
            expect(error <= _AUTOCAST_TOLERANCE * norm, f"in bfloat16, its result is off by {error / norm:.0%}")
        finite = (slope.isfinite().all() for slope in gradients(rough, leaves).values())
        expect(all(finite), "in bfloat16, its gradients are not finite")
