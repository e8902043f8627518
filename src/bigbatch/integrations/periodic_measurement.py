"""Measure a model periodically inside a third-party trainer, without affecting training."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from bigbatch.core import batches
from bigbatch.core.batches import Batch
from bigbatch.core.errors import BigbatchError, make_unknown_name_error
from bigbatch.core.seeding import CPU
from bigbatch.measure import Objective, eigenvalues, noise_scale, sharpness
from bigbatch.runtime.progress import log_message

MEASURES = ("noise_scale", "sharpness", "top_eigenvalue")


class PeriodicMeasurement:
    """Caches the first `examples` training examples, since iterating the loader again would advance its RNG state."""

    def __init__(self, *, every: int, examples: int, measures: Sequence[str]) -> None:
        if every < 1 or examples < 2:
            raise BigbatchError(f"every = {every} must be at least 1, and examples = {examples} at least 2.")
        self.measures = [measures] if isinstance(measures, str) else list(measures)
        for name in self.measures:
            if name not in MEASURES:
                raise make_unknown_name_error("measure", name, MEASURES)
        self.period, self.max_examples = every, examples
        self.reset_cache(is_resumed=False)

    def reset_cache(self, *, is_resumed: bool) -> None:
        self._capacity, self._is_full_epoch = self.max_examples, not is_resumed
        self._cached_batches: list[Batch] = []
        self._example_count = 0
        self._last_period_index: int | None = None

    def cache_batch(self, batch: Batch, example_count: int) -> None:
        """`example_count` is the loader's count. Only that of a run's first batch is used."""
        if self._is_full_epoch and not self._example_count and (rows := batches.count_examples(batch)) < example_count:
            raise BigbatchError(
                f"a batch of {example_count} examples has {rows} rows, and MeasureCallback needs one row per example. "
                "For a packing collator, measure with bigbatch.Objective and the DataLoader."
            )
        if self._example_count < self._capacity:
            batch = batches.select_examples(batch, slice(self._capacity - self._example_count))
            self._cached_batches.append(batches.move_to_device(batches.map_tensors(Tensor.clone, batch), CPU))
            self._example_count += batches.count_examples(batch)

    def end_epoch(self) -> None:
        """Stop caching after one full epoch, to avoid duplicates. A resumed run's first epoch may be partial."""
        if self._is_full_epoch and self._example_count:
            self._capacity = self._example_count
        self._is_full_epoch = True

    def measure_if_due(self, step: int, model: nn.Module, loss: Callable[..., Any]) -> dict[str, float]:
        """Return the metrics to log: first when the cache is full, to raise errors early, then once per period."""
        if self._example_count < self._capacity or step // self.period == self._last_period_index:
            return {}
        is_first, self._last_period_index = self._last_period_index is None, step // self.period
        try:
            objective = Objective(model, self._cached_batches, loss=loss)
            return {f"bigbatch/{name}": self._compute_metric(name, objective) for name in self.measures}
        except BigbatchError as error:
            if is_first:
                raise
            log_message(f"Skipped the measurement at step {step}: {error}")  # a later failure must not abort a long run
            return {}

    def _compute_metric(self, name: str, objective: Objective) -> float:
        if name == "sharpness":
            return sharpness(objective).value
        if name == "top_eigenvalue":
            return float(eigenvalues(objective).values[0])
        # The cached examples are a sample, so their squared gradient norm is biased upward by variance / count.
        noise = noise_scale(objective)
        signal = noise.squared_gradient - noise.variance / self._example_count
        return math.inf if signal <= 0 else noise.variance / signal
