import math

import pytest
import torch
from torch import nn

from bigbatch import Recipe, Task


def make_points(count, seed):
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return x, (x[:, 0] * x[:, 1] + x[:, 2] > 0).long()


@pytest.fixture(scope="session")
def make_task():
    def make(*, has_batchnorm=False, train_size=640, test_seed=1, **options):
        def build_model():
            return nn.Sequential(nn.Linear(6, 16), *[nn.BatchNorm1d(16)] * has_batchnorm, nn.Tanh(), nn.Linear(16, 2))

        test = None if test_seed is None else make_points(500, test_seed)
        return Task(build_model, make_points(train_size, 0), test, **options)

    return make


@pytest.fixture(scope="session")
def recipe():
    return Recipe(batch_size=16, epochs=4, optimizer={"name": "adamw", "lr": 0.02}, schedule="linear")


class QuadraticScoreFunction:
    """A training function whose score peaks at `best_lr`, and drops for more than `max_batch_size` in 4 epochs."""

    def __init__(self, best_lr=0.3, max_batch_size=math.inf, noise=1e-4):
        self.best_lr, self.max_batch_size, self.noise, self.calls = best_lr, max_batch_size, noise, []

    def __call__(self, recipe, seed):
        self.calls.append((recipe, seed))
        distance = 0 if recipe.batch_size == 16 else math.log2(recipe.optimizer.lr / self.best_lr) ** 2
        is_too_large = recipe.batch_size / recipe.epochs > self.max_batch_size / 4
        return 0.9 - 0.01 * distance - 0.05 * is_too_large + self.noise * math.sin(7 * seed + recipe.batch_size)


@pytest.fixture
def make_function():
    return QuadraticScoreFunction
