"""Learning-rate schedules.

`progress` is the fraction of the run's examples seen so far, not a step count, so a schedule is independent of the
batch size and the run length.
"""

import math
from bisect import bisect_right
from collections.abc import Callable
from itertools import pairwise
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, Field, field_validator

from bigbatch.core.spec import Spec


def _validate_fraction(value: float) -> float:
    if not 0 <= value < 1:
        raise ValueError(f"{value:g} is not a fraction of the run in [0, 1). Epoch 5 of 100 is 0.05.")
    return value


RunFraction = Annotated[float, AfterValidator(_validate_fraction)]


class _Schedule(Spec):
    name: str
    warmup: RunFraction = 0.0

    def get_warmup_factor(self, progress: float) -> float:
        """Return the warmup factor for a step that *ends* at `progress`, so that the first factor is nonzero."""
        return min(1.0, progress / self.warmup) if self.warmup else 1.0

    def get_decay_factor(self, progress: float) -> float:
        """Return the decay factor for a step that *starts* at `progress`, so that the last factor is nonzero."""
        return 1.0

    def get_momentum(self, position: float) -> float | None:
        """Return the momentum (or `betas[0]`) for a step that *starts* at `position`; None keeps the optimizer's."""
        return None

    def _get_decay_progress(self, progress: float) -> float:
        return min(1.0, max(0.0, progress - self.warmup) / (1 - self.warmup))


class Constant(_Schedule):
    """A constant learning rate after warmup."""

    name: Literal["constant"] = "constant"


class Step(_Schedule):
    """Multiply the learning rate by `factor` at each milestone."""

    name: Literal["step"] = "step"
    milestones: tuple[RunFraction, ...] = (0.5, 0.75)
    factor: float = Field(0.1, gt=0, le=1)

    def get_decay_factor(self, progress: float) -> float:
        return self.factor ** sum(progress >= milestone - 1e-12 for milestone in self.milestones)


class Linear(_Schedule):
    """Linear decay from the peak learning rate, at the end of warmup, to `final` times the peak."""

    name: Literal["linear"] = "linear"
    final: float = Field(0.0, ge=0, le=1)

    def get_decay_factor(self, progress: float) -> float:
        return 1 - (1 - self.final) * self._get_decay_progress(progress)


class Cosine(_Schedule):
    """Cosine decay from the peak learning rate, at the end of warmup, to `final` times the peak."""

    name: Literal["cosine"] = "cosine"
    final: float = Field(0.0, ge=0, le=1)

    def get_decay_factor(self, progress: float) -> float:
        return self.final + (1 - self.final) * (1 + math.cos(math.pi * self._get_decay_progress(progress))) / 2


Interpolation = Literal["linear", "cosine", "exponential"]
Knot = tuple[int | float, float, Interpolation]

# Each takes a float or an array as `fraction`.
INTERPOLATIONS: dict[Interpolation, Callable[[float, float, Any], Any]] = {
    "linear": lambda start, end, fraction: start + (end - start) * fraction,
    "cosine": lambda start, end, fraction: end + (start - end) * (1 + np.cos(np.pi * fraction)) / 2,
    "exponential": lambda start, end, fraction: start ** (1 - fraction) * end**fraction,
}


def _validate_knots(knots: tuple[Knot, ...]) -> tuple[Knot, ...]:
    steps = [step for step, _, _ in knots]
    if steps[:1] != [0] or any(first > second for first, second in pairwise(steps)):
        raise ValueError(f"the knots' steps must start at 0 and not decrease; got {steps}.")
    if (minimum := min(value for _, value, _ in knots)) < 0:
        raise ValueError(f"the knots' values must be at least 0; got {minimum:g}.")
    return knots


Knots = Annotated[tuple[Knot, ...], AfterValidator(_validate_knots)]


class Piecewise(_Schedule):
    """Any curve, as `Recipe.from_optimizer` reads it from a torch scheduler.

    The run is divided into `steps` equal intervals, and the values are constant within each. A knot is
    `[step, value, interpolation]`, where `linear`, `cosine` or `exponential` leads to it from the previous knot.
    `factors` multiplies the learning rate; `momenta` replaces `momentum` or `betas[0]`.
    """

    name: Literal["piecewise"] = "piecewise"
    steps: int = Field(ge=1)
    factors: Knots
    momenta: Knots | None = None

    @field_validator("momenta")
    @classmethod
    def _validate_momenta(cls, knots: Knots | None) -> Knots | None:
        if knots and (maximum := max(value for _, value, _ in knots)) >= 1:
            raise ValueError(f"a momentum must be below 1; got {maximum:g}.")
        return knots

    def get_decay_factor(self, progress: float) -> float:
        return self._interpolate_knots(self.factors, progress)

    def get_momentum(self, position: float) -> float | None:
        return self._interpolate_knots(self.momenta, position) if self.momenta else None

    def _interpolate_knots(self, knots: Knots, progress: float) -> float:
        # Rounding down recovers the scheduler's step even if each epoch ends with a partial batch.
        step = math.floor(progress * self.steps * (1 + 1e-12))
        index = bisect_right(knots, float(step), key=lambda knot: knot[0])
        if index == len(knots):
            return knots[-1][1]
        (start_step, start, _), (end_step, end, interpolation) = knots[index - 1 : index + 1]
        return float(INTERPOLATIONS[interpolation](start, end, (step - start_step) / (end_step - start_step)))


Schedule = Annotated[Constant | Step | Linear | Cosine | Piecewise, Field(discriminator="name")]
