"""Follows a DataLoader's custom `sampler` or `batch_sampler`."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sized
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, count, islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler, SubsetRandomSampler

from bigbatch.core.errors import BigbatchError
from bigbatch.core.seeding import derive_seed, use_seed

_MAX_UNSIZED_PASSES = 16  # over the dataset, beyond which a sampler without a length is considered infinite


def read_stock_sampler(sampler: Any, dataset_size: int) -> tuple[Tensor, bool] | None:
    """Return the indices that `sampler` yields in every epoch and whether it shuffles them, or None if unknown."""
    if type(sampler) is DistributedSampler:  # the loop shards each batch itself
        return torch.arange(dataset_size), sampler.shuffle
    if type(sampler) is SequentialSampler:
        return torch.arange(len(sampler)), False
    if type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(sampler.data_source):
        return torch.arange(len(sampler)), True
    if type(sampler) is SubsetRandomSampler:
        return torch.as_tensor(sampler.indices, dtype=torch.long).sort().values, True
    return None


@dataclass(frozen=True, eq=False)
class EpochSampler:
    """A custom sampler of `dataset`. Each run iterates over a copy, so that runs do not share its state.

    Attributes:
        is_batched: Whether it yields lists of indices, as a `batch_sampler` does.
        excluded_indices: Examples that are removed from every epoch, such as a validation split.
    """

    sampler: Any
    dataset: Any
    is_batched: bool
    excluded_indices: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.long))

    @cached_property
    def batch_size(self) -> int:
        """The size of the largest batch in the first epoch, before any exclusion."""
        return max(map(len, self._draw_epoch(self._copy_sampler(), 0, 0)))

    def exclude_indices(self, indices: Tensor) -> EpochSampler:
        return replace(self, excluded_indices=torch.cat([self.excluded_indices, indices]))

    def iterate_epochs(self, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the dataset indices of each epoch, and the positions in them at which the sampler's batches end."""
        sampler = self._copy_sampler()
        for epoch in count():
            index_batches = self._draw_epoch(sampler, seed, epoch)
            indices = torch.tensor(list(chain.from_iterable(index_batches)), dtype=torch.long)
            is_included = ~torch.isin(indices, self.excluded_indices)
            if not is_included.any():
                raise BigbatchError(f"the DataLoader's {self._get_name()} yields no examples in epoch {epoch + 1}.")
            stops = torch.tensor([len(batch) for batch in index_batches if batch]).cumsum(0)
            stops = is_included.cumsum(0)[stops - 1].unique()
            yield indices[is_included], stops[stops > 0]

    def _get_name(self) -> str:
        return f"{'batch_sampler' if self.is_batched else 'sampler'} {type(self.sampler).__name__}"

    def _copy_sampler(self) -> Any:
        try:
            return copy.deepcopy(self.sampler, {id(self.dataset): self.dataset})
        except (TypeError, RuntimeError):  # it holds an object that cannot be copied, such as a lock
            return self.sampler

    def _draw_epoch(self, sampler: Any, seed: int, epoch: int) -> list[list[int]]:
        for owner in sampler, getattr(sampler, "sampler", None):
            if owner is not None and hasattr(owner, "set_epoch"):
                owner.set_epoch(epoch)
        limit = None if isinstance(sampler, Sized) else _MAX_UNSIZED_PASSES * len(self.dataset) + 1
        with use_seed(derive_seed(seed, "sampler", epoch)):
            items = list(islice(sampler, limit))
        if len(items) == limit:
            raise BigbatchError(f"the DataLoader's {self._get_name()} does not end. Make it yield one epoch.")
        try:
            return [list(map(int, batch)) for batch in (items if self.is_batched else [items])]
        except (TypeError, ValueError):
            raise BigbatchError(f"the DataLoader's {self._get_name()} must yield integer indices.") from None
