from functools import partial

import pytest
import torch
from torch import nn

from bigbatch import Recipe
from bigbatch.methods import MethodContext, build_methods


@pytest.fixture(autouse=True)
def _seed_rng():
    torch.manual_seed(0)


@pytest.fixture
def images():
    return torch.randn(12, 2, 6, 6, dtype=torch.float64), torch.arange(12) % 3


@pytest.fixture
def network():
    layers = [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(64, 8), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(8, 3)).double()


@pytest.fixture
def make_methods(network, images):
    def build_from_specs(methods, *, model=network, sample_batch=images, class_count=3, **overrides):
        recipe = Recipe(**{"batch_size": 12, "epochs": 10, "methods": methods} | overrides)
        return build_methods(MethodContext(recipe, model, sample_batch, sample_batch[-1], class_count, 1000, 10_000))

    return build_from_specs


@pytest.fixture
def make_backward():
    """`make_backward(model, methods)` returns a reference backward pass, wrapped in each method's gradient hook."""

    def compose_backward(model, methods=(), criterion=nn.functional.cross_entropy):
        def run_backward(batch, *, track=True):
            model.zero_grad()
            buffers = {} if track else {name: buffer.clone() for name, buffer in model.named_buffers()}
            loss = criterion(torch.func.functional_call(model, buffers, batch[0]), batch[1])
            loss.backward()
            return loss.detach()

        backward = run_backward
        for method in methods:
            backward = partial(method.compute_gradient, backward)
        return backward

    return compose_backward
