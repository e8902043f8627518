"""A Gaussian process over a SearchSpace's axes, which proposes the next trials.

A dozen trials cannot map five axes, so the prior mean is a quadratic that peaks at the first candidate, and the trials
only have to correct it.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
from numpy.typing import NDArray

from bigbatch.adviser.candidates import Coordinates
from bigbatch.adviser.search.space import Axis

type Array = NDArray[np.float64]

_PRIOR_CURVATURE = 0.15
_KERNEL_WIDTHS, _NOISE_VARIANCES = (1.0, 1.5, 2.5), (0.03, 0.1, 0.3)
_SAMPLE_COUNT, _STEP_SIZES = 1000, (0.4, 0.8)
_EXPLORATION = 1.5  # standard deviations in the upper confidence bound


class Surrogate:
    """`scores` are higher for better, and NaN for a failed trial. At least one must be finite."""

    def __init__(self, axes: Sequence[Axis], points: Sequence[Coordinates], scores: Sequence[float]) -> None:
        self._axes = axes
        self._length_scales = np.array([axis.length_scale for axis in axes])
        self._is_categorical = np.array([axis.is_categorical for axis in axes])
        self._observed = self._to_matrix(points)
        self._best = self._observed[np.nanargmax(scores)]
        residuals = _standardize(np.asarray(scores, dtype=float)) - self._compute_prior_mean(self._observed)
        self._residuals = residuals - residuals.mean()
        self._width, self._noise = max(
            product(_KERNEL_WIDTHS, _NOISE_VARIANCES), key=lambda pair: self._compute_log_likelihood(*pair)
        )

    def propose_points(self, pending: Sequence[Coordinates], rng: np.random.Generator) -> Iterator[Coordinates]:
        """Yield points near the best trial, by upper confidence bound. `pending` trials reduce the variance."""
        samples = self._sample_neighbors(rng)
        covariance = self._compute_covariance(self._observed, self._width, self._noise)
        weights = np.linalg.solve(covariance, self._residuals)
        mean = self._compute_prior_mean(samples) + self._compute_kernel(samples, self._observed, self._width) @ weights
        known = np.vstack([self._observed, self._to_matrix(pending)])
        cross = self._compute_kernel(known, samples, self._width)
        explained = cross * np.linalg.solve(self._compute_covariance(known, self._width, self._noise), cross)
        upper_bounds = mean + _EXPLORATION * np.sqrt(np.maximum(0, 1 - explained.sum(0)))
        for sample in samples[np.argsort(-upper_bounds, kind="stable")]:
            yield {axis.name: float(value) for axis, value in zip(self._axes, sample, strict=True) if value}

    def _sample_neighbors(self, rng: np.random.Generator) -> Array:
        shape = _SAMPLE_COUNT, len(self._axes)
        low, high = np.array([(axis.low, axis.high) for axis in self._axes]).T
        steps = self._length_scales * rng.choice(_STEP_SIZES, (_SAMPLE_COUNT, 1)) * rng.normal(size=shape).clip(-2, 2)
        moved = np.where(self._is_categorical, np.floor(rng.uniform(0, high + 1, shape)), self._best + steps)
        return np.where(rng.random(shape) < 0.6, moved, self._best).clip(low, high)

    def _to_matrix(self, points: Sequence[Coordinates]) -> Array:
        rows = [[point.get(axis.name, 0) for axis in self._axes] for point in points]
        return np.array(rows, dtype=float).reshape(len(points), len(self._axes))

    def _compute_squared_distances(self, first: Array, second: Array) -> Array:
        offsets = first[:, None] - second
        return np.square(np.where(self._is_categorical, offsets != 0, offsets) / self._length_scales).sum(-1)

    def _compute_prior_mean(self, points: Array) -> Array:
        return -_PRIOR_CURVATURE * self._compute_squared_distances(points, np.zeros((1, len(self._axes))))[:, 0]

    def _compute_kernel(self, first: Array, second: Array, width: float) -> Array:
        """Matérn 5/2."""
        distances = np.sqrt(5 * self._compute_squared_distances(first, second)) / width
        return (1 + distances + distances**2 / 3) * np.exp(-distances)

    def _compute_covariance(self, points: Array, width: float, noise: float) -> Array:
        return self._compute_kernel(points, points, width) + noise * np.eye(len(points))

    def _compute_log_likelihood(self, width: float, noise: float) -> float:
        covariance = self._compute_covariance(self._observed, width, noise)
        return float(-self._residuals @ np.linalg.solve(covariance, self._residuals) - np.linalg.slogdet(covariance)[1])


def _standardize(scores: Array) -> Array:
    """Standardize the log regrets, so that one outlier does not hide the differences between good trials."""
    is_finite = np.isfinite(scores)
    regrets = scores[is_finite].max() - scores
    values = -np.log1p(regrets / (np.median(regrets[regrets > 0]) if (regrets > 0).any() else 1.0))
    values = np.where(is_finite, values, min(values[is_finite].min(), -1) - math.log(2))
    return (values - values.mean()) / (values.std() or 1)
