"""The model and the data that run.toml names. Replace both with your own."""

import torch
from torch import nn


def build_model(hidden: int = 64) -> nn.Module:
    """Build a new model. This is called once for each run, under that run's seed."""
    return nn.Sequential(
        nn.Linear(2, hidden),
        nn.ReLU(),
        nn.Linear(hidden, hidden),
        nn.ReLU(),
        nn.Linear(hidden, 3),
    )


def load_data() -> tuple[object, object]:
    """(train, test), or (train, validation, test). Each is (inputs, labels) tensors, a Dataset or a DataLoader."""
    # Three noisy spirals, one for each class.
    labels = torch.randint(3, (5000,))
    radius = 0.3 + 2 * torch.rand(5000)
    angle = 2 * torch.pi * labels / 3 + 4 * radius + 0.4 * torch.randn(5000)
    points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)
    return (points[:4000], labels[:4000]), (points[4000:], labels[4000:])
