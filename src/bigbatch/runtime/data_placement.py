"""Preload data onto the device, so that batches are gathered without host transfers."""

from contextlib import suppress

import torch
from torch.utils.data import default_collate

from bigbatch.core import batches
from bigbatch.core.datasets import Data, MapStyleData, TensorData
from bigbatch.runtime import memory

_PROBE_SIZE = 32
_MAX_MEMORY_FRACTION = 0.25


def preload_to_device(data: Data, device: torch.device, dtype: torch.dtype | None = None) -> Data:
    """Return `data` as tensors on `device` if it fits in memory, else unchanged.

    A Dataset is never preloaded: no number of equal reads shows that the next one is equal too.
    """
    if isinstance(data, MapStyleData) and type(data.dataset) is list:
        data = _stack_examples(data)
    if not isinstance(data, TensorData):
        return data
    if all(
        tensor.device == device and (dtype in (None, tensor.dtype) or not tensor.is_floating_point())
        for tensor in batches.get_tensors(data.data)
    ):
        return data
    return (
        TensorData(batches.move_to_device(data.data, device, dtype), data.ordering)
        if batches.count_bytes(data.data) < _get_memory_budget(device)
        else data
    )


def estimate_data_bytes(data: MapStyleData) -> int:
    return batches.count_bytes(data.sample_batch(_PROBE_SIZE)) * data.size // min(_PROBE_SIZE, data.size)


def _get_memory_budget(device: torch.device) -> float:
    return _MAX_MEMORY_FRACTION * memory.get_available_bytes(device)


def _stack_examples(data: MapStyleData) -> Data:
    """Return `data` unchanged if it has a custom `collate_fn` or sampler, is too large, or its shapes vary."""
    if data.collate_fn is default_collate and data.ordering.sampler is None:
        with suppress(RuntimeError):
            if estimate_data_bytes(data) < _get_memory_budget(torch.device("cpu")):
                examples = [data.dataset[index] for index in data.indices.tolist()]
                return TensorData(default_collate(examples), data.ordering)
    return data
