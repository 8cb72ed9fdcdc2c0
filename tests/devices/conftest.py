from functools import partialmethod

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

import attnlayers as al

from ..training.restoration.conftest import images, untrained_timm  # noqa: F401


@pytest.fixture
def compiler(monkeypatch):
    """A compiler that counts its graphs and their calls. Its graphs run eagerly."""
    counter, calls = CompileCounter(), []

    def backend(graph, inputs, **settings):
        compiled = counter(graph, inputs)
        return lambda *arguments: (calls.append(graph), compiled(*arguments))[1]

    torch.compiler.reset()
    monkeypatch.setattr(nn.Module, "compile", partialmethod(nn.Module.compile, backend=backend))
    with al.attention_backend("sdpa"):
        yield counter, calls
