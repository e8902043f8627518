"""Fully connected networks."""

import math
from typing import Literal

import torch
from pydantic import Field
from torch import nn

from bigbatch.zoo.base import NetworkSpec, Norm, Shape, init_glorot_uniform, make_dense_layers


class MLP(NetworkSpec):
    """`depth` hidden layers of `hidden` units. `init_scale` multiplies the initial weights."""

    hidden: int = Field(128, ge=1, le=65_536)
    depth: int = Field(2, ge=0, le=1000)
    norm: Norm = "batch"
    dropout: float = Field(0.0, ge=0, lt=1)
    init: Literal["torch", "glorot"] = "torch"
    init_scale: float = Field(1.0, gt=0)

    input_kind = "features"

    def build(self, shape: Shape, outputs: int) -> nn.Module:
        sizes = [math.prod(shape), *[self.scale_width(self.hidden)] * self.depth]
        model = nn.Sequential(nn.Flatten(), *make_dense_layers(sizes, outputs, self.dropout, self.norm))
        if self.init == "glorot":
            init_glorot_uniform(model)
        with torch.no_grad():
            for layer in model:
                if isinstance(layer, nn.Linear):
                    layer.weight.mul_(self.init_scale)
        return model


class F1(MLP):
    """Keskar et al. (2017), for MNIST: five hidden layers of 512."""

    hidden: int = Field(512, ge=1, le=65_536)
    depth: int = Field(5, ge=0, le=1000)
    init: Literal["torch", "glorot"] = "glorot"


class F2(F1):
    """Keskar et al. (2017), for speech frames: seven hidden layers of 512."""

    depth: int = Field(7, ge=0, le=1000)
