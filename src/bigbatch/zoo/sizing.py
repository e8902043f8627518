"""Infer a network's input shape and output size from the data."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor, nn

from bigbatch.core import batches
from bigbatch.core.datasets import Data, StreamData
from bigbatch.core.errors import BigbatchError
from bigbatch.core.forward import get_target
from bigbatch.data.labels import MAX_CLASSES
from bigbatch.data.splits import Splits
from bigbatch.zoo.base import Shape
from bigbatch.zoo.networks import NETWORKS, network

MAX_STREAM_EXAMPLES = 100_000
"""The number of examples read from a stream to count its classes. A stream may be infinite."""

_INPUT_DESCRIPTIONS = {
    "features": "floating-point inputs",
    "images": "floating-point images of shape (channels, height, width)",
    "tokens": "sequences of integer tokens, as read from a text file",
}


class Dimensions(NamedTuple):
    shape: Shape
    outputs: int


def _sample_example(data: Data) -> tuple[Tensor, Tensor]:
    batch = data.sample_batch(1)
    target = get_target(batch)
    inputs = [tensor for tensor in batches.get_tensors(batch) if tensor is not target]
    if len(inputs) != 1 or not isinstance(target, Tensor):
        raise BigbatchError(
            "inferring a network's size requires exactly one input and one target per example. "
            'Use a model factory instead, as in model = "module:function".'
        )
    return inputs[0], target


def infer_dimensions(splits: Splits, *, binary: bool = False) -> Dimensions:
    """Infer one input's shape and the number of outputs. With `binary`, two classes share one logit."""
    x, y = _sample_example(splits.train)
    if splits.classes:
        outputs = len(splits.classes)
    elif y.is_floating_point() or splits.kind == "regression":
        outputs = y[0].numel()
    else:
        datasets = (data for data in (splits.train, splits.validation, splits.test) if data is not None)
        has_tokens = x.shape == y.shape and not x.is_floating_point()
        outputs = 1 + max(_find_max_index(data, has_tokens=has_tokens) for data in datasets)
        if outputs > MAX_CLASSES:
            raise BigbatchError(f"the label {outputs - 1:,} exceeds the limit of {MAX_CLASSES:,} classes.")
    if binary and y.ndim == 1 and not y.is_floating_point():
        if outputs > 2:
            raise BigbatchError(f'"bce" is for 2 classes, and the data has {outputs:,}. Use "cross_entropy".')
        outputs = 1
    return Dimensions(tuple(x.shape[1:]), outputs)


def _find_max_index(data: Data, *, has_tokens: bool) -> int:
    """Return the largest label, including input tokens if `has_tokens`, since they share the vocabulary."""
    loader = islice(data.read(1000), MAX_STREAM_EXAMPLES // 1000 if isinstance(data, StreamData) else None)
    tensor_lists = (batches.get_tensors(batch) if has_tokens else [get_target(batch)] for batch in loader)
    return max(int(tensor.max()) for tensors in tensor_lists for tensor in tensors)


def make_network_factory(
    name: str, settings: Mapping[str, Any], splits: Splits, *, binary: bool = False
) -> Callable[[], nn.Module]:
    x, _ = _sample_example(splits.train)
    input_kind = NETWORKS[name].input_kind
    compatible = {"features": x.ndim > 1, "images": x.ndim == 4} if x.is_floating_point() else {"tokens": x.ndim == 2}
    if not compatible.get(input_kind):
        others = [other for other, spec in NETWORKS.items() if compatible.get(spec.input_kind)]
        raise BigbatchError(
            f"the model {name!r} takes {_INPUT_DESCRIPTIONS[input_kind]}, but got {x.dtype} "
            f"of shape {tuple(x.shape[1:])}. Use {', '.join(others) + ' or ' if others else ''}a custom model."
        )
    return partial(network, name, *infer_dimensions(splits, binary=binary), **settings)
