"""The steps to a target score at each batch size, for a runner that returns only the score of a whole run."""

import math
from dataclasses import dataclass

import numpy as np

from bigbatch.adviser.candidates import build_scaled_recipe
from bigbatch.adviser.scaling import round_significant
from bigbatch.core.errors import BigbatchError
from bigbatch.core.recipe import Recipe
from bigbatch.trials import Trial, TrialResult, TrialRunner
from bigbatch.trials.runner import make_not_learning_error

_REFERENCE_LENGTHS = (1 / 8, 1 / 4, 1 / 2, 1)
_TARGET_LENGTH = 1 / 2
_LR_FACTORS = (1, 1 / 2)
_MAX_CORRECTIONS, _MAX_CORRECTION = 2, 4
_MAX_LENGTH_RATIO, _MIN_SIZES, _MAX_SIZES = 3, 3, 10


@dataclass(frozen=True)
class Crossing:
    """`length` is the baseline runs of work, and `seconds` the time, that `recipe` needs to reach the target."""

    recipe: Recipe
    length: float
    seconds: float


class ScoreSweep:
    """Short runs of the baseline give its score as a function of length, and so convert any score to a length.

    If a larger batch scores in one run what the baseline does in a quarter, it needs four times the examples.
    """

    def __init__(self, runner: TrialRunner, seed: int) -> None:
        self._runner, self._seed, self.work = runner, seed, 0.0
        recipes = dict.fromkeys(runner.stretch_recipe(runner.baseline, length) for length in _REFERENCE_LENGTHS)
        results = [result for result in self._run_recipes(list(recipes)) if result.is_finished]
        if len(results) < 2:
            raise BigbatchError("the sweep needs a baseline of at least 2 epochs, to shorten. Give batch_size.")
        self._baseline_run, scores = results[-1], np.array([_get_score(result) for result in results])
        if scores[0] == scores[-1]:
            raise make_not_learning_error(f"its score is {scores[0]:.4g} at every length")
        self._sign = np.sign(scores[-1] - scores[0])  # longer training is better
        # np.interp needs increasing scores. Of the lengths with equal scores, the shortest counts.
        self._scores, indices = np.unique(np.maximum.accumulate(self._sign * scores), return_index=True)
        self._log_lengths = np.log([self._get_length(results[index]) for index in indices])
        self.target = float(self._sign * np.interp(math.log(_TARGET_LENGTH), self._log_lengths, self._scores))

    def measure_sizes(self, target: float | None) -> list[Crossing]:
        """Double the batch until it needs three times the fewest examples."""
        self.target = self.target if target is None else target
        runner, target_length = self._runner, self._convert_to_length(self.target)
        crossings = [Crossing(runner.baseline, target_length, self._baseline_run.seconds * target_length)]
        for shift in range(1, _MAX_SIZES):
            lengths, batch_size = [crossing.length for crossing in crossings], runner.baseline.batch_size << shift
            is_far_enough = len(lengths) >= _MIN_SIZES and lengths[-1] > _MAX_LENGTH_RATIO * min(lengths)
            if is_far_enough or batch_size > (runner.data_size or math.inf):
                break
            if not (crossing := self._find_crossing(batch_size, lengths[-1], target_length)):
                break
            crossings.append(crossing)
        return crossings

    def _find_crossing(self, batch_size: int, length: float, target_length: float) -> Crossing | None:
        runner = self._runner
        scaled = build_scaled_recipe(
            runner.baseline, batch_size, data_size=runner.data_size, has_summed_loss=runner.has_summed_loss
        )
        lrs = [round_significant(scaled.optimizer.lr * factor) for factor in _LR_FACTORS]
        for _ in range(_MAX_CORRECTIONS + 1):
            recipes = [runner.stretch_recipe(scaled.replace(optimizer={"lr": lr}), length) for lr in lrs]
            if not (results := [result for result in self._run_recipes(recipes) if result.is_finished]):
                return None
            best = max(results, key=lambda result: self._sign * _get_score(result))
            correction = min(target_length / self._convert_to_length(_get_score(best)), _MAX_CORRECTION)
            lrs, length = [best.recipe.optimizer.lr], self._get_length(best) * correction
            if self._scores[0] < self._sign * _get_score(best):  # otherwise the correction is only a lower bound
                return Crossing(best.recipe, length, best.seconds * correction)
        return None

    def _convert_to_length(self, score: float) -> float:
        return math.exp(np.interp(self._sign * score, self._scores, self._log_lengths))

    def _get_length(self, result: TrialResult) -> float:
        return self._runner.estimate_work(Trial(result.recipe, result.seed))

    def _run_recipes(self, recipes: list[Recipe]) -> list[TrialResult]:
        results = self._runner.run_trials([Trial(recipe, self._seed) for recipe in recipes])
        for result in results:
            self.work += result.work
            self._runner.release_model(result)
        return results


def _get_score(result: TrialResult) -> float:
    if math.isnan(score := result.validation_score):
        raise BigbatchError(
            "the sweep needs a validation score, since it may not choose on test data. Give batch_size."
        )
    return score
