"""The interface between the training loop and its methods. The loop refers to no concrete method."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from bigbatch.core.batches import Batch
from bigbatch.core.recipe import Recipe


class BackwardFunction(Protocol):
    def __call__(self, batch: Batch, *, track: bool = True) -> Tensor:
        """Overwrite each parameter's `.grad` with the gradient of the global batch, and return the loss.

        Handles accumulation, ranks, precision and BatchNorm groups. With `track=False`, BatchNorm uses batch statistics
        and does not update its running statistics. An input that requires grad also receives its gradient, up to a
        positive factor, in the rows that this rank computed.
        """


@dataclass(frozen=True)
class MethodContext:
    """The recipe, model and data properties that methods are built from."""

    recipe: Recipe
    model: nn.Module
    sample_batch: Batch
    """A few examples sampled across the training data, on the model's device."""
    labels: Tensor | None
    """All training targets, if the data is in memory."""
    class_count: int | None
    """None unless the task is classification with a criterion that accepts class probabilities."""
    data_size: int | None
    total_examples: int
    is_sum_reduction: bool = False
    """Whether the loss is a sum over the batch instead of a mean."""


class StepPlan(NamedTuple):
    """The batch size and the learning rate decay factor of the next step."""

    batch_size: int
    decay: float


class Method:
    """Modifies the batch, the gradient or the update. Every hook is a no-op unless overridden.

    `adjust_step_plan` and `sample_parameters` run on the host before each step. `transform_batch`, `compute_gradient`
    and `apply_update` may be captured in a CUDA graph, so they must use static shapes, never synchronize with the host,
    generate no random numbers, and update their state in place.
    """

    cost = 1.0
    """Gradient evaluations per example loaded."""

    def adjust_step_plan(self, plan: StepPlan) -> StepPlan:
        return plan

    def sample_parameters(self, batch_size: int, generator: torch.Generator) -> tuple[Tensor, ...]:
        """Sample the random parameters of `transform_batch`, as CPU tensors. `batch_size` counts examples as loaded.

        `generator` depends only on the run's seed and step, so all ranks and resumed runs sample the same values.
        """
        return ()

    def transform_batch(self, batch: Batch, random_parameters: tuple[Tensor, ...]) -> Batch:
        """Transform the global batch, out of place. `random_parameters` are on the batch's device."""
        return batch

    def compute_gradient(self, backward: BackwardFunction, batch: Batch, *, track: bool = True) -> Tensor:
        """Write the gradient for the optimizer to each `.grad`, and return the loss. Earlier methods are innermost."""
        return backward(batch, track=track)

    def apply_update(self, step: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
        """Update the parameters and return the loss. `step` computes the gradient and steps the optimizer."""
        return step(batch)

    @contextmanager
    def scored(self) -> Iterator[None]:
        """Temporarily load the weights that are evaluated and saved as the final model."""
        yield

    def get_state(self) -> dict[str, Tensor]:
        """Return the tensors that a checkpoint saves and restores in place. They must exist from construction."""
        return {}
