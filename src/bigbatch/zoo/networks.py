"""The registry of built-in networks."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from bigbatch.core.errors import BigbatchError, make_unknown_name_error
from bigbatch.zoo.base import NetworkSpec
from bigbatch.zoo.convolutional import CNN10, CNN11, Deep, ResNet18, Shallow, SmallCNN
from bigbatch.zoo.dense import F1, F2, MLP
from bigbatch.zoo.transformer import Transformer

NETWORKS: dict[str, type[NetworkSpec]] = {
    "mlp": MLP,
    "cnn": SmallCNN,
    "f1": F1,
    "f2": F2,
    "c1": Shallow,
    "c2": Deep,
    "c3": Shallow,
    "c4": Deep,
    "cnn10": CNN10,
    "cnn11": CNN11,
    "resnet18": ResNet18,
    "transformer": Transformer,
}


def parse_network_spec(name: str, settings: Mapping[str, Any]) -> NetworkSpec:
    if name not in NETWORKS:
        unknown_name = make_unknown_name_error("model", name, NETWORKS)
        raise BigbatchError(f'{unknown_name} For a custom model, use "module:function".')
    try:
        return NETWORKS[name].from_dict(settings)
    except BigbatchError as error:
        raise BigbatchError(f"model_args of {name}: {error}") from None


def network(name: str, shape: Sequence[int], outputs: int, **settings: Any) -> nn.Module:
    """Build a built-in network for inputs of `shape`, with `outputs` classes or values.

    Example:
        >>> network("mlp", (40,), 10, hidden=32)[-1]
        Linear(in_features=32, out_features=10, bias=True)
    """
    return parse_network_spec(name, settings).build(tuple(shape), outputs)
