"""Classifies the user's tensors, lists, Datasets and DataLoaders, and wraps each in an interface from `datasets`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, Subset, TensorDataset, default_collate

from bigbatch.core import batches
from bigbatch.core.batches import Batch
from bigbatch.core.datasets import (
    LAYOUT_PROBES,
    Data,
    IndexableData,
    MapStyleData,
    Ordering,
    StreamData,
    TensorData,
    convert_to_tensor,
    copy_loader,
    serialize_examples,
)
from bigbatch.core.errors import BigbatchError
from bigbatch.core.forward import get_target
from bigbatch.core.opaque_batch import copy_containers
from bigbatch.core.sampling import EpochSampler, read_stock_sampler
from bigbatch.core.seeding import use_seed

_DEFAULT_STREAM_BATCH_SIZE = 256


def as_data(data: Any, name: str = "data") -> Data:
    """Wrap tensors or arrays (a tuple or a mapping of them), a Dataset, a DataLoader or a list of batches."""
    wrapped = _wrap_data(data, name)
    if isinstance(wrapped, IndexableData) and not wrapped.size:
        raise BigbatchError(f"{name} is empty; expected at least one example.")
    return wrapped


def _wrap_data(data: Any, name: str) -> Data:
    if isinstance(data, IndexableData | StreamData):
        return data
    if isinstance(data, DataLoader):
        return _wrap_loader(data)
    if isinstance(data, IterableDataset):
        return _wrap_loader(DataLoader(data, batch_size=_DEFAULT_STREAM_BATCH_SIZE))
    if isinstance(data, Iterator):
        raise BigbatchError(f"{name} is an iterator, which can be read only once. Pass a list, Dataset or DataLoader.")
    if isinstance(data, list) and not data:
        raise BigbatchError(f"{name} is empty; expected at least one example.")
    if type(data) is tuple:
        data = tuple(np.array(column) if isinstance(column, list) else column for column in data)
    is_batch = isinstance(data, Tensor | np.ndarray | Mapping | tuple)
    if is_batch or (isinstance(data, list) and isinstance(data[0], Tensor | np.ndarray)):
        return TensorData(batches.map_tensors(convert_to_tensor, data))
    if isinstance(data, list) and _holds_single_examples(data, name):
        return MapStyleData(data, torch.arange(len(data)))
    if isinstance(data, list | str) or not (hasattr(data, "__getitem__") or hasattr(data, "__getitems__")):
        if isinstance(data, str) or not isinstance(data, Iterable):
            raise BigbatchError(f"{name} is a {type(data).__name__}. Pass (x, y) tensors, a Dataset or a DataLoader.")
        return StreamData(data)
    return _wrap_dataset(data, torch.arange(len(data)), Ordering())


def _holds_single_examples(items: list[Any], name: str) -> bool:
    """Distinguish a list of examples from a list of batches. Raises if the items are valid as both."""
    first, target = items[0], get_target(items[0])
    if target is not None and not isinstance(target, list | tuple | Mapping) and getattr(target, "ndim", 0) == 0:
        return True
    tensors = batches.get_tensors(first)
    if any(len({len(tensor) for tensor in batches.get_tensors(item)}) > 1 for item in items[:16]):
        return True
    if not tensors or any(tensor.ndim > 1 for tensor in tensors):
        return False
    if isinstance(first, Mapping) and "input_ids" in first:  # a batch of token sequences has two dimensions
        return True
    raise BigbatchError(
        f"each item of {name} holds only vectors of length {len(tensors[0])}, so it may be one example or a batch. "
        "Pass DataLoader(items, shuffle=True) for examples, or DataLoader(items, batch_size=None) for batches."
    )


def _wrap_dataset(dataset: Any, indices: Tensor, ordering: Ordering, **options: Any) -> IndexableData:
    while type(dataset) is Subset:
        dataset, indices = dataset.dataset, torch.as_tensor(dataset.indices, dtype=torch.long)[indices]
    if type(dataset) is TensorDataset and options.get("collate_fn", default_collate) is default_collate:
        data = TensorData(tuple(tensor.detach() for tensor in dataset.tensors), ordering)
        return data if torch.equal(indices, torch.arange(data.size)) else data.select_subset(indices)
    return MapStyleData(dataset, indices, ordering=ordering, **options)


def _wrap_loader(loader: DataLoader[Any]) -> Data:
    """Wrap the examples that `loader` yields, with every setting but its batch size."""
    batch_sampler: Any = loader.batch_sampler
    dataset: Any = loader.dataset
    is_batched = batch_sampler is not None and type(batch_sampler) is not BatchSampler
    ordering = Ordering(drop_last=not is_batched and getattr(batch_sampler, "drop_last", False))
    if _overrides_iteration(loader) and is_batched:
        raise BigbatchError(
            f"{type(loader).__name__} overrides __iter__ and has a custom batch_sampler, so its batches cannot be "
            "resized. Move the work of __iter__ into collate_fn."
        )
    if _overrides_iteration(loader) or isinstance(dataset, IterableDataset) or batch_sampler is None:
        return _wrap_streaming_loader(loader, ordering)
    names = ("collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context")
    options = {name: getattr(loader, name) for name in names}
    sampler = batch_sampler if is_batched else batch_sampler.sampler
    if stock := read_stock_sampler(sampler, len(dataset)):
        return _wrap_dataset(dataset, stock[0], replace(ordering, shuffle=stock[1]), **options)
    epoch_sampler = EpochSampler(sampler, dataset, is_batched)
    indices = next(epoch_sampler.iterate_epochs(0))[0].sort().values  # what evaluation and measurements read
    return MapStyleData(dataset, indices, ordering=replace(ordering, sampler=epoch_sampler), **options)


def _overrides_iteration(loader: DataLoader[Any]) -> bool:
    return any(getattr(type(loader), name) is not getattr(DataLoader, name) for name in ("__iter__", "_get_iterator"))


def _wrap_streaming_loader(loader: DataLoader[Any], ordering: Ordering) -> StreamData:
    def has_example_rows(probe: list[int]) -> bool:
        probe_loader = copy_loader(loader, len(probe), collate_fn=partial(_collate_probe, loader.collate_fn, probe))
        with use_seed(0):
            return batches.has_example_rows(next(iter(probe_loader), None), len(probe))

    batch_size = getattr(loader.batch_sampler, "batch_size", None)
    if batch_size is None or loader.collate_fn is default_collate or all(map(has_example_rows, LAYOUT_PROBES)):
        return StreamData(copy_loader(loader, batch_size), ordering)
    if not _overrides_iteration(loader):
        return StreamData(copy_loader(loader, batch_size, collate_fn=serialize_examples), ordering, loader.collate_fn)
    if has_example_rows([0] * batch_size):  # it delegates to another loader, which keeps its batch size
        return StreamData(loader, ordering)
    raise BigbatchError(
        f"{type(loader).__name__} overrides __iter__ and its batches do not have one row per example, so their "
        "examples cannot be counted. Move the work of __iter__ into collate_fn."
    )


def _collate_probe(collate_fn: Callable[[list[Any]], Batch], probe: list[int], examples: list[Any]) -> Batch:
    return collate_fn(copy_containers([examples[index % len(examples)] for index in probe]))
