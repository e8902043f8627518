import pytest
import torch
from torch import nn


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def images():
    return torch.randn(12, 2, 6, 6, dtype=torch.float64), torch.arange(12) % 3


@pytest.fixture
def network():
    layers = [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(64, 8), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(8, 3)).double()
