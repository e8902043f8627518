"""Batches without one row per example, such as packed sequences, graphs and lists of images."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from bigbatch.core.seeding import use_seed


@dataclass(frozen=True, eq=False)
class OpaqueBatch:
    """Uncollated examples. Only `collate_fn` knows the layout of its result, so each subset is collated anew.

    Attributes:
        seed: Seeds the global RNGs for `collate_fn`.
        transforms: Applied in order to each collated tensor, for example to move it to the device.
    """

    examples: Sequence[Any]
    collate_fn: Callable[[list[Any]], Any]
    seed: int = 0
    transforms: tuple[Callable[[Tensor], Tensor], ...] = ()

    @cached_property
    def collated(self) -> Any:
        with use_seed(self.seed):
            value = self.collate_fn(copy_containers(list(self.examples)))
        for transform in self.transforms:
            value = map_nested_tensors(transform, value)
        return value


def copy_containers(node: Any) -> Any:
    """Return a copy that shares its tensors with `node`, for user code that pops keys or assigns attributes."""
    return map_nested_tensors(lambda tensor: tensor, node)


def map_nested_tensors(function: Callable[[Tensor], Any], node: Any) -> Any:
    """Apply `function` to each tensor in containers, dataclasses and objects with a `to` method. Keeps their types."""
    if isinstance(node, int | float | str):
        return node
    if isinstance(node, Tensor):
        return function(node)
    if isinstance(node, PackedSequence):  # batch_sizes must stay on the CPU
        data, sorted_indices, unsorted_indices = map_nested_tensors(function, (node[0], *node[2:]))
        return PackedSequence(data, node.batch_sizes, sorted_indices, unsorted_indices)
    if isinstance(node, tuple | list):
        children = [map_nested_tensors(function, child) for child in node]
        return type(node)(*children) if hasattr(node, "_fields") else type(node)(children)
    if isinstance(node, Mapping):
        return replace_items(node, {key: map_nested_tensors(function, child) for key, child in node.items()})
    if dataclasses.is_dataclass(node):
        names = [field.name for field in dataclasses.fields(node)]
    elif isinstance(node, SimpleNamespace) or (hasattr(node, "to") and not callable(node)):
        names = list(getattr(node, "__dict__", ()))
    else:
        return node
    clone = copy.copy(node)
    for name in names:
        object.__setattr__(clone, name, map_nested_tensors(function, getattr(clone, name)))
    return clone


def replace_items(mapping: Mapping[Any, Any], items: dict[Any, Any]) -> Mapping[Any, Any]:
    """Return a copy of `mapping` with new values. A mutable mapping keeps its type, which may add attribute access."""
    if type(mapping) is dict or not isinstance(mapping, MutableMapping):
        return items
    clone = copy.copy(mapping)
    for key, value in items.items():
        clone[key] = value
    return clone
