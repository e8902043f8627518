"""One recipe under several seeds."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Literal, Self

from pydantic import Field

from bigbatch.adviser.verdict import Estimate, estimate_mean
from bigbatch.core.recipe import Recipe
from bigbatch.core.record import Record
from bigbatch.trials import TrialResult


class Arm(Record):
    """`scores` has one entry for each seed, and `mean` is NaN if any run failed."""

    recipe: Recipe
    scores: tuple[float, ...]
    mean: Estimate
    runs: tuple[TrialResult, ...] = Field(repr=False)

    @classmethod
    def from_runs(cls, runs: Sequence[TrialResult]) -> Self:
        scores = tuple(run.score for run in runs)
        return cls(recipe=runs[0].recipe, scores=scores, mean=estimate_mean(scores), runs=tuple(runs))

    def get_finite(
        self, name: Literal["score", "validation_score", "train_loss", "train_score", "seconds"]
    ) -> list[float]:
        """Return the known values of the runs that finished."""
        return [value for run in self.runs if run.is_finished and math.isfinite(value := getattr(run, name))]

    def get_mean(self, name: Literal["score", "validation_score", "train_loss", "train_score"]) -> float:
        return fmean(self.get_finite(name) or [math.nan])

    @property
    def ignores_seed(self) -> bool:
        """Whether every seed gave exactly the same result."""
        outcomes = {repr((run.score, run.validation_score, run.train_loss)) for run in self.runs}
        return len(self.get_finite("score")) > 1 and len(outcomes) == 1
