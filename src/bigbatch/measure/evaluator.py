"""Forward passes over one batch, in micro-batches.

Results are sums over examples. `Objective` adds them over batches and ranks, then divides once.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from bigbatch.core import batches
from bigbatch.core.batches import Batch
from bigbatch.core.errors import BigbatchError
from bigbatch.core.loss import Count, CriterionLoss, FunctionLoss, MeanTerms
from bigbatch.core.scoring import score_batch
from bigbatch.core.seeding import derive_seed, seed_global_rngs
from bigbatch.measure.functional_model import FunctionalModel
from bigbatch.measure.loader import IndexedBatch
from bigbatch.runtime.memory import retry_on_out_of_memory

type Sums = NDArray[np.float64]


@dataclass
class MicroBatchLimit:
    """The target micro-batch size. It is shared, so that a reduction after out-of-memory persists."""

    size: int


@dataclass(frozen=True)
class Evaluator:
    """The loss of an active `FunctionalModel`.

    Attributes:
        parameters: The leaf tensors that the model currently uses as its trainable parameters.
        limit: None if the examples of a batch interact, so that it must not be split.
        seed: Set for a model that draws random numbers in evaluation mode.
    """

    model: FunctionalModel
    parameters: Sequence[Tensor]
    loss: CriterionLoss | FunctionLoss
    limit: MicroBatchLimit | None = None
    seed: int | None = None

    def compute_terms(self, batch: Batch) -> MeanTerms:
        return self.loss.compute_terms(self.model.module, self.model.move_batch(batch))

    def compute_score_terms(self, batch: Batch) -> list[Count]:
        """The loss total, the loss count, the number of correct predictions and the number of labels."""
        scores = score_batch(self.loss, self.model.module, self.model.move_batch(batch))
        return [*scores.loss, *(scores.accuracy or (0, 0))]

    def sum_score_terms(self, indexed_batch: IndexedBatch) -> Sums:
        rows = self.map_micro_batches(lambda batch: [*map(float, self.compute_score_terms(batch))], indexed_batch)
        return np.sum(list(rows), axis=0)

    def map_micro_batches[T](self, function: Callable[[Batch], T], indexed_batch: IndexedBatch) -> Iterator[T]:
        """Yield `function(micro_batch)` for each micro-batch, reducing `limit` on out-of-memory."""
        batch_index, batch = indexed_batch
        batch_size, start = batches.count_examples(batch), 0
        limit = self.limit or MicroBatchLimit(batch_size)

        def get_size(target_size: int) -> int:
            # Round the count, because a tiny final micro-batch is slow.
            remaining = batch_size - start
            return -(-remaining // max(1, round(remaining / target_size)))

        def run_micro_batch(target_size: int) -> T:
            if self.seed is not None:
                seed_global_rngs(derive_seed(self.seed, batch_index, start), self.model.device)
            return function(batches.select_examples(batch, slice(start, start + get_size(target_size))))

        def get_failed_size(target_size: int) -> int:
            if self.limit is None:
                raise create_group_size_error(batch_size, batch_size // 2)
            return get_size(target_size)

        while start < batch_size:
            result, limit.size = retry_on_out_of_memory(run_micro_batch, limit.size, get_failed_size)
            start += get_size(limit.size)
            yield result
            del result  # free it before the next micro-batch


def create_group_size_error(group_size: int, max_group_size: int) -> BigbatchError:
    return BigbatchError(
        f"a group of {group_size:,} examples does not fit in memory, and cannot be split because they interact. "
        f"For BatchNorm, pass batchnorm_group={max(2, max_group_size)} or batchnorm='running'. For a loss that cannot "
        f"be split, return (sum, count) from it or pass sample={max(2, max_group_size)}."
    )
