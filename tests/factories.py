"""Factories for small tasks, models and recipes. Test subprocesses import them too."""

import torch
from torch import nn

import bigbatch as bb


def make_vector_data(count=120, seed=0, dtype=torch.float32):
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed), dtype=dtype)
    return x, x[:, :3].argmax(1)


def build_mlp():
    return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 3))


def build_batchnorm_mlp():
    return nn.Sequential(nn.Linear(6, 12, bias=False), nn.BatchNorm1d(12), nn.Tanh(), nn.Linear(12, 3))


def make_task(model=build_mlp, count=120, **options):
    return bb.Task(model=model, train=make_vector_data(count), test=make_vector_data(40, seed=1), **options)


def make_recipe(**changes):
    base = bb.Recipe(batch_size=32, epochs=2, optimizer={"name": "sgd", "lr": 0.1}, precision="float32")
    return base.replace(**changes)


def make_image_data(count=50, seed=0):
    x = torch.rand(count, 3, 6, 6, generator=torch.Generator().manual_seed(seed))
    return x, x.mean((2, 3)).argmax(1)


def build_convnet():
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2)),
        *(nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 3)),
    )


def make_image_splits():
    return make_image_data(300), make_image_data(40, seed=1)


def assert_same_weights(first, second, **tolerances):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), **tolerances or {"rtol": 0, "atol": 0})
