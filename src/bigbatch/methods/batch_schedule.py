"""Batch size and learning rate as functions of the number of examples seen."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from bigbatch.core import methods as specs
from bigbatch.core.errors import BigbatchError
from bigbatch.core.recipe import Recipe
from bigbatch.core.spec import Spec
from bigbatch.methods.batch_growth import build_grow_batch
from bigbatch.methods.method import Method, StepPlan
from bigbatch.optim.schedules import LearningRateSchedule

_SCALING_EXPONENTS = {"constant": 0.0, "sqrt": 0.5, "linear": 1.0}


class _BatchScheduleSpec(Spec):
    sizes: dict[NonNegativeInt, PositiveInt]
    rule: Literal["constant", "sqrt", "linear"]


class BatchSchedule:
    """A piecewise constant global batch size. `sizes` maps a number of examples seen to the batch size from then on.

    `rule` scales the learning rate with the batch size: `linear` (usual for SGD), `sqrt` (usual for Adam), or
    `constant`, where batch growth replaces learning rate decay.

    Example:
        >>> schedule = BatchSchedule({0: 64, 10_000: 256}, rule="sqrt")
        >>> schedule.size(12_000), schedule.rate(12_000, 256)
        (256, 2.0)
    """

    total: int | None = None
    """The length of the run in examples, or None if the schedule is unbounded."""

    drop_last = False
    """Whether `ScheduledSampler` avoids a smaller batch at the end of an epoch."""

    def __init__(self, sizes: Mapping[int, int], *, rule: Literal["constant", "sqrt", "linear"]) -> None:
        self.sizes = _BatchScheduleSpec.from_dict({"sizes": sizes, "rule": rule}).sizes
        self._exponent = _SCALING_EXPONENTS[rule]
        if 0 not in self.sizes:
            raise BigbatchError(f"sizes = {self.sizes} has no initial batch size. Add the key 0, as in {{0: 128}}.")

    @staticmethod
    def from_recipe(
        recipe: Recipe, *, data_size: int | None = None, tokens_per_example: float | None = None
    ) -> BatchSchedule:
        """Build a schedule from the recipe's warmup, decay, length and `grow_batch` method, if it has one."""
        return _RecipeSchedule(recipe, recipe.total_examples(data_size, tokens_per_example), data_size)

    def size(self, seen: int) -> int:
        """Return the size of the batch that starts after `seen` examples."""
        return self.sizes[max(start for start in self.sizes if start <= seen)]

    def rate(self, seen: int, size: int, examples: int | None = None) -> float:
        """Return the learning rate multiplier at batch size `size`. `examples` is the length of a partial batch."""
        return float((size / self.size(0)) ** self._exponent)

    def get_momentum(self, seen: int) -> float | None:
        """Return the momentum after `seen` examples, or None if the schedule does not set it."""
        return None


class _RecipeSchedule(BatchSchedule):
    def __init__(self, recipe: Recipe, total_examples: int, data_size: int | None) -> None:
        self.total, self._base_batch_size = total_examples, recipe.batch_size
        self._lr_schedule = LearningRateSchedule(recipe.schedule, total_examples)
        self.drop_last, self._growth = bool(recipe.drop_last), Method()
        for spec in recipe.methods:
            if isinstance(spec, specs.GrowBatch):
                self._growth = build_grow_batch(spec, recipe, data_size)
            elif isinstance(spec, specs.DynamicSampling):
                raise BigbatchError("dynamic_sampling has no schedule: it depends on gradients. Use bigbatch.train.")

    def size(self, seen: int) -> int:
        return self._growth.adjust_step_plan(
            StepPlan(self._base_batch_size, self._lr_schedule.get_decay(seen))
        ).batch_size

    def rate(self, seen: int, size: int, examples: int | None = None) -> float:
        return self._lr_schedule.get_lr_factor(seen, examples or size) * size / self._base_batch_size

    def get_momentum(self, seen: int) -> float | None:
        return self._lr_schedule.get_momentum(seen)
