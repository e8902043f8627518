"""Exact gradient accumulation in the Hugging Face Trainer."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import Trainer
from transformers.trainer_utils import has_length

from bigbatch.core.batches import Batch
from bigbatch.integrations.micro_batch_weights import MicroBatchWeights


def wrap_method(trainer: Trainer, name: str, wrapper: Callable[..., Any]) -> None:
    """Route a public trainer method through `wrapper`, since callbacks receive neither the batches nor the logger."""
    setattr(trainer, name, partial(wrapper, getattr(trainer, name)))


class WeightedAccumulation:
    """Computes each micro-batch's loss as if it were a whole batch, and accumulates with `MicroBatchWeights`.

    The Trainer's `num_items_in_batch` is exact only if the model uses it, and many models accept and ignore it.
    """

    def __init__(self, trainer: Trainer, weights: MicroBatchWeights) -> None:
        self._trainer, self._weights = trainer, weights
        self._sizes: list[int] = []
        self._step_count, self._is_weighted = 1, False
        self._batch: Batch = None
        wrap_method(trainer, "training_step", self._run_training_step)
        wrap_method(trainer, "compute_loss", self._compute_loss)

    def start_update(self, sizes: list[int], step_count: int = 1, *, is_weighted: bool = True) -> None:
        """`step_count` is the number of global steps in the update. Unless `is_weighted`, the loss is only checked."""
        self._sizes, self._step_count, self._is_weighted = list(sizes), step_count, is_weighted
        self._weights.start_update()

    def _run_training_step(self, step: Callable[..., Tensor], model: nn.Module, batch: Batch, *args: Any) -> Tensor:
        if not self._sizes:
            return step(model, batch, *args)
        trainer, previous_loss, self._batch = self._trainer, self._weights.loss, batch
        try:
            if not self._is_weighted:
                return step(model, batch, *args)
            trainer.current_gradient_accumulation_steps = 1
            loss = step(model, batch, trainer._get_num_items_in_batch([batch], trainer.args.device))
        finally:
            self._batch, self._sizes = None, self._sizes[1:]
        # The Trainer logs the sum of the returned values, divided by the number of global steps.
        return loss.new_zeros(()) + (self._weights.loss - previous_loss) * self._step_count

    def _compute_loss(self, compute_loss: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        loss = compute_loss(model, *args, **kwargs)
        if self._batch is not None and self._is_weighted:
            self._weights.add_loss(loss, self._batch, self._sizes[0], model.parameters())
        elif self._batch is not None and self._trainer.current_gradient_accumulation_steps == 1:
            self._weights.compute_weight(loss, self._batch, self._sizes[0])  # fail now, not when the batch grows
        return loss


def get_micro_batch_sizes(trainer: Trainer, start_index: int, count: int) -> list[int]:
    """Return the numbers of examples in `count` micro-batches, whose shapes may not show them, as when packed."""
    size = trainer.state.train_batch_size or trainer.args.train_batch_size
    if trainer.args.world_size > 1 or not has_length(trainer.train_dataset):  # Accelerate pads the ranks' last batches
        return [size] * count
    example_count = len(trainer.train_dataset)
    return [
        min(size, example_count - index * size % example_count) for index in range(start_index, start_index + count)
    ]
