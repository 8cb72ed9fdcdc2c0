import pytest
import torch

from attnlayers.training.muon import Muon
from attnlayers.training.state import MovingAverage


def test_muon_follows_torchs():
    start = [torch.randn(shape) for shape in [(8, 16), (8, 16), (16, 8)]]
    ours, theirs = ([x.clone().requires_grad_() for x in start] for _ in range(2))
    optimizers = [
        Muon(ours, 0.01, 0.1, torch.float32),
        torch.optim.Muon(theirs, 0.01, 0.1, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(5):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for a, b, x in zip(ours, theirs, start, strict=True):
        assert (a - b).norm() < 0.03 * (b - x).norm()  # torch's iterates in bfloat16


def test_the_average_starts_fast_and_ends_at_its_decay():
    average, model = (torch.nn.Linear(1, 1, bias=False) for _ in range(2))
    torch.nn.init.ones_(model.weight)
    for step, expected in [(0, 1.0), (10, 0.5), (10**6, 0.01)]:
        torch.nn.init.zeros_(average.weight)
        MovingAverage(average, model).update(0.99, step)
        assert average.weight.item() == pytest.approx(expected)
