"""Loads fixed data in batches that are identical on every pass, sharded across ranks."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from itertools import accumulate, groupby, islice, repeat

import torch
from torch import Tensor

from bigbatch.core import batches
from bigbatch.core.batches import Batch
from bigbatch.core.datasets import Data, IndexableData, StreamData, TensorData
from bigbatch.core.errors import BigbatchError
from bigbatch.core.opaque_batch import OpaqueBatch
from bigbatch.core.seeding import make_generator
from bigbatch.runtime import distributed

type IndexedBatch = tuple[int, Batch]
"""A batch and its index among the batches of all ranks."""

MAX_CACHE_BYTES = 32 << 20
"""The limit on lazily loaded data held in memory."""


class DeterministicLoader:
    """`data` with its random augmentation fixed by `seed`."""

    def __init__(self, data: Data, seed: int) -> None:
        self.data, self.seed = data, seed
        self._checksum: int | None = None
        self._cache_key: object = None
        self._cache: list[IndexedBatch] = []
        self.size = (
            data.size if isinstance(data, IndexableData) else sum(map(batches.count_examples, self._read_stream(data)))
        )
        if not self.size:
            raise BigbatchError("the data is empty. Pass at least one example.")

    @property
    def is_stream(self) -> bool:
        return isinstance(self.data, StreamData)

    def load_probe(self, size: int) -> Batch:
        """One batch of about `size` examples, and at least two if the data has two."""
        if isinstance(self.data, IndexableData):
            return self.data.sample_batch(size, seed=self.seed)
        batch = next(self._rebatch_stream(self.data, [size]))
        return batches.concatenate_batches([batch, batch]) if batches.count_examples(batch) == 1 < self.size else batch

    def draw_sample(self, size: int, *seed_keys: int | str) -> DeterministicLoader:
        """A loader of `size` examples, drawn without replacement."""
        indices = self._draw_permutation("sample", *seed_keys)[:size].sort().values
        if isinstance(self.data, IndexableData):
            return DeterministicLoader(self.data.select_subset(indices), self.seed)
        selected, start = [], 0
        for batch in self._read_stream(self.data):
            stop = start + batches.count_examples(batch)
            if len(batch_indices := indices[(indices >= start) & (indices < stop)]):
                selected.append(batches.select_examples(batch, batch_indices - start))
            start = stop
        return DeterministicLoader(StreamData(selected), self.seed)

    def get_batch_sizes(self, max_size: int) -> list[int]:
        """Near-equal sizes of up to `max_size`. Unless that is 1, a leftover single example joins another batch."""
        batch_count = max(1, min(-(-self.size // max_size), self.size // min(max_size, 2)))
        size, remainder = divmod(self.size, batch_count)
        return [size + 1] * remainder + [size] * (batch_count - remainder)

    def iterate_batches(self, max_size: int, shuffle_seed: int | None = None) -> Iterator[IndexedBatch]:
        """This rank's batches. A stream ignores `shuffle_seed`."""
        key = (max_size, shuffle_seed, distributed.get_rank(), distributed.get_world_size())
        if self._cache_key == key:
            yield from self._cache
            return
        cache, free_bytes = [], -1 if isinstance(self.data, TensorData) else MAX_CACHE_BYTES
        for index, batch in self._read_batches(self.get_batch_sizes(max_size), shuffle_seed):
            if free_bytes >= 0:
                free_bytes -= batches.count_bytes(batch) * distributed.get_world_size()
                cache.append((index, batch))
            if free_bytes < 0:
                cache.clear()
            yield index, batch
        if free_bytes >= 0:
            self._cache_key, self._cache = key, cache

    def _read_batches(self, sizes: list[int], shuffle_seed: int | None) -> Iterator[IndexedBatch]:
        shard = slice(distributed.get_rank(), None, distributed.get_world_size())
        if isinstance(self.data, StreamData):
            return islice(enumerate(self._rebatch_stream(self.data, sizes)), shard.start, None, shard.step)
        if isinstance(self.data, TensorData) and shuffle_seed is None:
            tensors, stops = self.data.data, list(enumerate(accumulate(sizes)))[shard]
            return (
                (index, batches.select_examples(tensors, slice(stop - sizes[index], stop))) for index, stop in stops
            )
        order = torch.arange(self.size) if shuffle_seed is None else self._draw_permutation("groups", shuffle_seed)
        return zip(
            range(len(sizes))[shard], self.data.load_batches(order.split(sizes)[shard], seed=self.seed), strict=True
        )

    def _draw_permutation(self, *seed_keys: int | str) -> Tensor:
        return torch.randperm(self.size, generator=make_generator(self.seed, *seed_keys))

    def _rebatch_stream(self, stream: StreamData, sizes: list[int]) -> Iterator[Batch]:
        """Batches that were padded to different lengths are not merged."""

        def get_example_shapes(batch: Batch) -> list[torch.Size]:
            return [] if isinstance(batch, OpaqueBatch) else [tensor.shape[1:] for tensor in batches.get_tensors(batch)]

        batch_index = 0
        for _, same_shape_batches in groupby(self._read_stream(stream), get_example_shapes):
            requested_sizes = (sizes[min(batch_index, len(sizes) - 1)] for _ in repeat(None))
            for batch in batches.rebatch_examples(same_shape_batches, requested_sizes):
                batch_index += 1
                yield batch

    def _read_stream(self, stream: StreamData) -> Iterator[Batch]:
        """Raises at the end of a pass, before any result is returned, if its checksum differs from the first's."""
        checksum = 0
        for batch in stream.iter_source_batches(seed=self.seed):
            for tensor in batches.get_tensors(batch):
                checksum = zlib.crc32(tensor.contiguous().flatten().view(torch.uint8).cpu().numpy().data, checksum)
            yield batch
        if self._checksum not in (None, checksum):
            raise BigbatchError(
                "the stream is not deterministic: a second pass under the same seed returned different data. "
                "Seed its random generator, or materialize it first, as in list(loader)."
            )
        self._checksum = checksum
