"""Fields common to all measurement results, and argument validation."""

import math
import time
from collections.abc import Callable
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from bigbatch.core.errors import BigbatchError
from bigbatch.core.record import Array, Record

FORWARD_WORK, GRADIENT_WORK, HVP_WORK = 1 / 3, 1.0, 2.0
"""The work per example of each kind of pass, in gradient evaluations."""

Vectors = Annotated[Array, Field(default_factory=lambda: np.empty(0), exclude=True, repr=False)]
"""Flat vectors of the model's dimension. They are excluded from JSON, so they are empty after deserialization."""


class Settings(Record):
    """The function that was measured.

    Attributes:
        examples: The number of examples in the loss: less than `population` for a sample.
        batchnorm: The statistics that BatchNorm used, or None if the model has no such layer.
        group: The maximum number of examples in one forward pass, if that affects the loss.
        grouping: Groups are a seeded shuffle, except for a stream.
        random: Whether the model draws random numbers with dropout disabled. `seed` makes them repeatable.
    """

    parameters: int
    examples: int
    population: int
    batchnorm: Literal["batch", "running"] | None
    group: int | None
    grouping: Literal["seeded", "arrival order"] | None
    random: bool
    seed: int
    precision: str
    device: str


class Cost(Record):
    """`work` is in single-example gradients. A forward pass counts as 1/3, and a Hessian-vector product as 2."""

    work: float
    seconds: float


class Measurement(Record):
    """`sampling_error` is the standard error relative to the value on all the data, if a sample was measured."""

    settings: Settings
    cost: Cost
    sampling_error: float | None = None


class CostMeter:
    """The cumulative work of an Objective and its copies."""

    work = 0.0

    def start_interval(self) -> Callable[[], Cost]:
        """Return a function that computes the cost since this call."""
        initial_work, start_time = self.work, time.perf_counter()
        return lambda: Cost(work=self.work - initial_work, seconds=time.perf_counter() - start_time)


def require_positive(**options: float) -> None:
    for name, value in options.items():
        if not 0 < value < math.inf:
            raise BigbatchError(f"{name} = {value!r}: expected a finite number greater than 0.")


def require_integer(minimum: int, **options: int | None) -> None:
    for name, value in options.items():
        if value is not None and (not isinstance(value, int | np.integer) or value < minimum):
            raise BigbatchError(f"{name} = {value!r}: expected an integer of at least {minimum}.")


def require_finite(value: float, name: str = "loss") -> float:
    if not math.isfinite(value):
        raise BigbatchError(
            f"the {name} is {value} at the model's weights, but must be finite. Check the data and the weights "
            "for NaN or infinity; a run that diverged cannot be measured."
        )
    return value
