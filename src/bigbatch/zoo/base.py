"""The base class and layer builders of the built-in networks."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import ClassVar, Literal

from pydantic import Field
from torch import nn

from bigbatch.core.spec import Spec

type Shape = tuple[int, ...]
type Norm = Literal["batch", "layer", "none"]


class NetworkSpec(Spec):
    """A network's settings, which are the keys of `model_args`. `width` multiplies every hidden size."""

    width: float = Field(1.0, gt=0, le=64)

    input_kind: ClassVar[Literal["features", "images", "tokens"]]

    @abstractmethod
    def build(self, shape: Shape, outputs: int) -> nn.Module:
        """Build the network for inputs of `shape`, which excludes the batch dimension."""

    def scale_width(self, size: int) -> int:
        return max(1, round(size * self.width))


def make_dense_layers(sizes: Sequence[int], outputs: int, dropout: float = 0, norm: Norm = "batch") -> list[nn.Module]:
    """Build fully connected layers. `sizes` holds the input size, then the hidden sizes."""
    layers: list[nn.Module] = []
    for in_features, out_features in pairwise(sizes):
        # BatchNorm cancels a bias, whose gradient would be pure rounding error that Adam then amplifies.
        layers.append(nn.Linear(in_features, out_features, bias=norm != "batch"))
        if norm != "none":
            layers.append(nn.BatchNorm1d(out_features) if norm == "batch" else nn.LayerNorm(out_features))
        layers += [nn.ReLU(inplace=True), *make_dropout(dropout)]
    return [*layers, nn.Linear(sizes[-1], outputs)]


def make_dropout(probability: float) -> list[nn.Module]:
    return [nn.Dropout(probability)] if probability else []


def init_glorot_uniform(model: nn.Module) -> nn.Module:
    """Apply Glorot-uniform weights and zero biases in place: the Keras default, which the original studies use."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return model
