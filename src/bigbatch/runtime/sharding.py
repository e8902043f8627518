"""Divides a computation that is identical on every rank of a process group between those ranks."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from bigbatch.core.errors import BigbatchError
from bigbatch.runtime import distributed

_COMPARED_ENTRY_COUNT = 1024


def get_run_process_group() -> dist.ProcessGroup | None:
    """Return the group of the ranks that train the current run, or None for a single process."""
    return dist.group.WORLD if distributed.get_world_size() > 1 else None


def map_sharded(function: Callable[..., Tensor], group: dist.ProcessGroup, first: Tensor, *others: Tensor) -> Tensor:
    """Return `function(first, *others)`, with each rank computing one shard of dimension 0.

    `function` must treat the indices of dimension 0 independently, and preserve the shape and dtype of `first`.
    """
    shard_size = -(-len(first) // group.size())
    rows = slice(group.rank() * shard_size, (group.rank() + 1) * shard_size)
    shard = first.new_zeros(shard_size, *first.shape[1:])  # all_gather requires equal sizes
    if row_count := len(first[rows]):
        shard[:row_count] = function(first[rows], *(other[rows] for other in others))
    return _all_gather(shard, group).flatten(0, 1)[: len(first)]


def require_replicated(tensor: Tensor, group: dist.ProcessGroup, description: str) -> None:
    """Raise on every rank if evenly spaced entries of `tensor` differ between the ranks of `group`."""
    entries = _all_gather(tensor.flatten()[:: -(-tensor.numel() // _COMPARED_ENTRY_COUNT)].contiguous(), group)
    if (entries - entries[0]).abs().max() > 1e-3 * entries.abs().max():
        raise BigbatchError(
            f"{description} differ between the {group.size()} ranks of process_group. Pass only the group over which "
            "gradients are averaged before each step, or process_group=None."
        )


def _all_gather(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    gathered = torch.empty(group.size(), *tensor.shape, dtype=tensor.dtype, device=tensor.device)
    dist.all_gather(list(gathered), tensor, group)
    return gathered
