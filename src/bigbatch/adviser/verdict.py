"""Whether one recipe is as good as another, from a few seeds of each: a sequential non-inferiority test."""

import math
import statistics
from bisect import bisect_left
from collections.abc import Sequence
from typing import Literal

from bigbatch.core.record import Record

CONFIDENCE = 0.9
"""Of the intervals that describe an estimate. A verdict's interval is wider: see `get_confidence`."""
MAX_SEEDS = 1000

type Verdict = Literal["matches", "better", "worse", "cannot tell", "unverified"]
PASSING_VERDICTS = ("matches", "better")

_MAX_ERROR_PER_LOOK, _ERROR_SPENDING = 0.015, 0.6
_PROPORTION_MARGIN, _RELATIVE_MARGIN, _MIN_ERROR = 0.025, 0.01, 0.002


class Estimate(Record):
    value: float
    stderr: float
    interval: tuple[float, float]


class Judgement(Record):
    """
    Attributes:
        gain: The candidate's mean score minus the reference's, with the sign such that higher is better.
        confidence: Of `gain.interval`.
        more_seeds: For an open verdict, how many more seeds per arm would decide it at the current means and
            variances. None if that is more than 1,000.
    """

    verdict: Verdict
    gain: Estimate
    margin: float
    confidence: float = CONFIDENCE
    more_seeds: int | None = None

    @property
    def is_open(self) -> bool:
        return self.verdict in ("cannot tell", "unverified")


def estimate_mean(scores: Sequence[float]) -> Estimate:
    """Return the mean, with Student's interval."""
    return _build_estimate(statistics.fmean(scores), [(_compute_variance(scores), len(scores))], CONFIDENCE)


def estimate_difference(first: Sequence[float], second: Sequence[float], *, confidence: float = CONFIDENCE) -> Estimate:
    """Return the first mean minus the second, with Welch's interval."""
    samples = [(_compute_variance(scores), len(scores)) for scores in (first, second)]
    return _build_estimate(statistics.fmean(first) - statistics.fmean(second), samples, confidence)


def get_default_margin(score: float, higher_is_better: bool) -> float:
    """Return `0.025 * sqrt(p (1 - p))` for a proportion `p`, such as an accuracy, and 1% of any other score.

    The first is 0.5 points at 96% and 1 point at 80%. A score from 1 to 100 is read as a percentage.
    """
    if not higher_is_better or not 0 <= score <= 100:
        return _RELATIVE_MARGIN * abs(score)
    maximum = 1 if score <= 1 else 100
    error = max(maximum - score, _MIN_ERROR * maximum)  # a perfect score still needs a margin
    return min(_PROPORTION_MARGIN * math.sqrt(score * error), 5 * _RELATIVE_MARGIN * score)


def get_confidence(run_count: int, *, is_first_candidate: bool = True) -> float:
    """Return the confidence level for a look at `run_count` runs, over both arms.

    The error is spent over the looks, so that seeds can be added until the verdict is decided. A later candidate gets
    half as much. The constants keep the simulated total under 5%: see benchmarks/adviser/calibration.py.
    """
    error = min(_MAX_ERROR_PER_LOOK, _ERROR_SPENDING / run_count**2)
    return 1 - (2 * error if is_first_candidate else error)


def compare_scores(
    candidate: Sequence[float],
    reference: Sequence[float],
    *,
    higher_is_better: bool,
    margin: float | None = None,
    resolution: float = 0,
    is_first_candidate: bool = True,
) -> Judgement:
    """`better` or `worse` if the whole interval is beyond the margin, and `matches` if it rules out `worse`.

    A NaN is a failed run. One makes the candidate `worse`; the reference's are left out, which favors the reference.
    With no estimate of the variance between seeds, the verdict is `unverified`.

    Args:
        resolution: The smallest possible change of a score. Seeds that tie by chance still have this much noise.
    """
    sign = 1 if higher_is_better else -1
    reference = [score for score in reference if math.isfinite(score)] or [math.nan]
    if margin is None:
        margin = get_default_margin(statistics.fmean(reference), higher_is_better)
    arms = [[sign * score for score in scores] for scores in (candidate, reference)]
    confidence = get_confidence(len(candidate) + len(reference), is_first_candidate=is_first_candidate)
    variances = [max(_compute_variance(scores), resolution**2) or math.inf for scores in arms]
    gain = _build_estimate(
        statistics.fmean(arms[0]) - statistics.fmean(arms[1]),
        list(zip(variances, map(len, arms), strict=True)),
        confidence,
    )
    low, high = gain.interval
    verdict: Verdict
    more_seeds = None
    if not all(map(math.isfinite, candidate)) or high < -margin:
        verdict = "worse"
    elif low >= -margin:
        verdict = "better" if low > margin else "matches"
    elif not math.isfinite(gain.stderr):
        verdict = "unverified"
    else:
        verdict = "cannot tell"
        more_seeds = _count_more_seeds(len(candidate), variances, abs(gain.value + margin), is_first_candidate)
    return Judgement(verdict=verdict, gain=gain, margin=margin, confidence=confidence, more_seeds=more_seeds)


def _count_more_seeds(seed_count: int, variances: list[float], distance: float, is_first_candidate: bool) -> int | None:
    """Count the further seeds per arm that bring the interval's half-width under `distance`."""

    def is_decisive(count: int) -> bool:
        confidence = get_confidence(2 * count, is_first_candidate=is_first_candidate)
        return _build_estimate(0, [(variance, count) for variance in variances], confidence).interval[1] < distance

    counts = range(seed_count + 1, MAX_SEEDS + 1)
    index = bisect_left(counts, True, key=is_decisive)
    return index + 1 if index < len(counts) else None


def _compute_variance(scores: Sequence[float]) -> float:
    return statistics.variance(scores) if len(scores) > 1 and all(map(math.isfinite, scores)) else math.inf


def _build_estimate(value: float, samples: Sequence[tuple[float, int]], confidence: float) -> Estimate:
    """For a sum of independent means, each given as the variance of its scores and their count."""
    from scipy.special import stdtrit

    variance = sum(sample_variance / count for sample_variance, count in samples)
    half_width = stderr = math.sqrt(variance)
    if 0 < variance < math.inf:
        degrees_of_freedom = 1 / sum((term / count / variance) ** 2 / (count - 1) for term, count in samples)
        half_width = stderr * float(stdtrit(degrees_of_freedom, (1 + confidence) / 2))
    return Estimate(value=value, stderr=stderr, interval=(value - half_width, value + half_width))
