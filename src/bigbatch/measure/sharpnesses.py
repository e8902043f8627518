"""Sharpness: the increase in the loss within a neighborhood of the weights."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from bigbatch.core.datasets import IndexableData
from bigbatch.core.errors import BigbatchError, make_unknown_name_error
from bigbatch.core.record import Array
from bigbatch.measure import ascent
from bigbatch.measure.ascent import SearchState
from bigbatch.measure.functional_model import Point
from bigbatch.measure.loader import DeterministicLoader
from bigbatch.measure.objective import Objective, require_objective
from bigbatch.measure.result import Measurement, Vectors, require_integer, require_positive
from bigbatch.measure.subspace import Subspace
from bigbatch.measure.vectors import compute_norm, dot, draw_rademacher
from bigbatch.runtime.progress import show_progress

_PAPER_ITERATIONS = 10
_MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT, _MAX_SAMPLE_SIZE = 8, 16, 4096
_STEP_OVERHEAD_BYTES = 2 << 20
_MIN_GRADIENT_CHANGE, _DOMINANT_CURVATURE = 0.2, 8  # at the first vertex, relative to the slope at the origin
_SUBSPACE_SHIFT = 0.3
_MAX_RESTART_COST, _RESTART_COUNT = 20_000, 8  # the cost is weights x examples


class _SharpnessResult(Measurement):
    """
    Attributes:
        loss: The loss at the model's own weights.
        weight_norm: The Euclidean norm of the trainable weights.
        status: `converged`; `capped` if the solver reached its evaluation limit; or `stalled` if the increase is
            below the rounding error of the loss, in which case the value is the first-order estimate.
        history: The value after each evaluation on all the data.
        offset: The flat step from the weights that attains the value.
    """

    value: float
    loss: float
    weight_norm: float
    status: Literal["converged", "capped", "stalled"]
    history: Array
    offset: Vectors

    @property
    def converged(self) -> bool:
        return self.status == "converged"


class Sharpness(_SharpnessResult):
    epsilon: float
    subspace: int | None
    solver: str


class AdaptiveSharpness(_SharpnessResult):
    rho: float
    kind: Literal["worst", "average"]
    stderr: float | None = None


@dataclass(frozen=True)
class _Box:
    """The set of offsets A (radius * u), for u in the cube [-1, 1]^n."""

    radius: Tensor
    subspace: Subspace | None = None

    def compute_offset(self, point: Tensor) -> Tensor:
        return self.subspace.matvec(self.radius * point) if self.subspace else self.radius * point

    def project_gradient(self, gradient: Tensor) -> Tensor:
        return (self.subspace.rmatvec(gradient) if self.subspace else gradient).mul_(self.radius)

    def evaluate_point(self, objective: Objective, point: Tensor) -> tuple[float, Tensor]:
        loss, gradient = objective.compute_loss_and_gradient(self.compute_offset(point).add_(objective.weights))
        return loss, self.project_gradient(gradient)


def sharpness(
    objective: Objective,
    *,
    epsilon: float = 1e-3,
    subspace: int | None = None,
    solver: Literal["ascent", "lbfgsb"] = "ascent",
    tolerance: float = 0.01,
    max_evaluations: int = 60,
) -> Sharpness:
    """Keskar's sharpness: 100 (max f(x + Ay) - f(x)) / (1 + f(x)), over |y_i| <= epsilon (|(A⁺x)_i| + 1).

    A is the identity, or a random matrix of `subspace` columns with entries of +1 and -1. The value is a lower bound.
    Rescaling the weights can change it without changing the function, so also use `adaptive_sharpness`.

    Args:
        solver: `ascent` stops when the remaining relative gain is below `tolerance`, or after `max_evaluations`
            full-data gradients. `lbfgsb` is the paper's 10 iterations of L-BFGS-B.

    Example:
        >>> objective = Objective(torch.nn.Linear(4, 3), (torch.randn(100, 4), torch.randint(3, (100,))))
        >>> sharpness(objective, epsilon=5e-4).value > 0
        True

    Keskar et al. (2017), On large-batch training for deep learning, arXiv:1609.04836.
    """
    require_objective(objective)
    require_positive(epsilon=epsilon, tolerance=tolerance)
    require_integer(1, subspace=subspace, max_evaluations=max_evaluations)
    if solver not in ("ascent", "lbfgsb"):
        raise make_unknown_name_error("solver", solver, ["ascent", "lbfgsb"])
    get_cost = objective.meter.start_interval()
    matrix = Subspace(objective.weights, subspace, objective.seed) if subspace else None
    box = _Box((matrix.coordinates if matrix else objective.weights).abs().add_(1).mul_(epsilon), matrix)
    fields = _maximize_increase(objective, box, _compute_keskar_scale, solver, tolerance, max_evaluations)
    return Sharpness(**fields, epsilon=epsilon, subspace=subspace, solver=solver, cost=get_cost())


def adaptive_sharpness(
    objective: Objective,
    *,
    rho: float | None = None,
    kind: Literal["worst", "average"] = "worst",
    tolerance: float = 0.01,
    max_evaluations: int = 60,
) -> AdaptiveSharpness:
    """The loss increase when each weight is perturbed in proportion to its magnitude. It is invariant to rescaling.

    The worst case is max f(w + d) - f(w) over |d_i| <= rho |w_i|, with rho = 0.001 by default. The average case is
    the mean increase for Gaussian d_i of standard deviation rho |w_i|, with rho = 0.01 by default. It has a `stderr`.

    Andriushchenko et al. (2023), A modern look at the relationship between sharpness and generalization.
    """
    require_objective(objective)
    if kind not in ("worst", "average"):
        raise make_unknown_name_error("kind", kind, ["worst", "average"])
    rho = (1e-3 if kind == "worst" else 1e-2) if rho is None else rho
    require_positive(rho=rho, tolerance=tolerance)
    require_integer(1 if kind == "worst" else 4, max_evaluations=max_evaluations)
    get_cost = objective.meter.start_interval()
    box = _Box(objective.weights.abs().mul_(rho))
    if kind == "worst":
        fields = _maximize_increase(objective, box, lambda loss: 1.0, "ascent", tolerance, max_evaluations)
    else:
        fields = _estimate_mean_increase(objective, box, tolerance, max_evaluations // 2)
    return AdaptiveSharpness(**fields, rho=rho, kind=kind, cost=get_cost())


def _compute_keskar_scale(loss: float) -> float:
    if loss <= -1:
        raise BigbatchError(
            f"the loss is {loss:.3g}, and Keskar's metric divides by 1 + loss, which must be positive. "
            "Add a constant to the loss, or use adaptive_sharpness."
        )
    return 100 / (1 + loss)


def _maximize_increase(
    objective: Objective, box: _Box, get_scale: Callable[[float], float], solver: str, tolerance: float, max_count: int
) -> dict[str, Any]:
    loss, gradient = objective.compute_loss_and_gradient()
    scale, gradient = get_scale(loss), box.project_gradient(gradient)
    first_order = float(gradient.abs().sum())
    origin = torch.zeros_like(gradient)
    search = SearchState(partial(box.evaluate_point, objective), max_count, loss, gradient, origin)
    if solver == "lbfgsb":
        start = origin if first_order else _draw_vertex(objective, gradient, 0) / 2
        with search.show_progress("Sharpness", 2 * _PAPER_ITERATIONS):
            converged = ascent.run_lbfgsb(search, start, _PAPER_ITERATIONS)
    else:
        converged = _run_ascent(objective, box, search, tolerance)

    status, increase, point = "converged" if converged else "capped", search.increase, search.point
    if not increase and first_order:
        status, increase, point = "stalled", first_order, gradient.sign()
    offset = box.compute_offset(point)
    error = objective.sampling_error(lambda fold: fold.loss(fold.weights + offset) - fold.loss(), fitted=increase)
    return _get_common_fields(objective) | {
        "value": increase * scale,
        "status": status,
        "history": np.array(search.history) * scale,
        "offset": offset.cpu().numpy(),
        "sampling_error": error and error * scale,
    }


def _run_ascent(objective: Objective, box: _Box, search: SearchState, tolerance: float) -> bool:
    """Sign ascent, on samples and then on all the data, then Rprop if that has not converged.

    Returns whether either converged.
    """
    vertex = ascent.select_vertex(search.gradient, _draw_vertex(objective, search.point, 0))
    vertex, is_warm_start = _ascend_on_samples(objective, box, vertex, dot(search.gradient, vertex))
    lbfgsb_search = replace(search, history=[])
    with search.show_progress("Sharpness", ascent.SIGN_ASCENT_STEPS):
        converged = ascent.run_sign_ascent(search, vertex, tolerance, is_warm_start=is_warm_start)
    if converged and is_warm_start:
        return True
    with search.show_progress("Sharpness, Rprop", search.max_evaluations):
        converged = converged or ascent.run_rprop(search, tolerance)
    # In a subspace, local maxima differ by several percent, and L-BFGS-B may find a higher one.
    if box.subspace and len(search.history) <= search.max_evaluations - 2 * _PAPER_ITERATIONS:
        with lbfgsb_search.show_progress("Sharpness, L-BFGS-B", 2 * _PAPER_ITERATIONS):
            ascent.run_lbfgsb(lbfgsb_search, lbfgsb_search.point, _PAPER_ITERATIONS)
        search.merge_search(lbfgsb_search)
    # In low dimensions, local maxima differ widely and restarts are cheap.
    if objective.dimension * objective.loader.size <= _MAX_RESTART_COST:
        for index in range(1, 1 + _RESTART_COUNT):
            ascent.run_sign_ascent(search, _draw_vertex(objective, vertex, index), tolerance)
    return converged


def _ascend_on_samples(objective: Objective, box: _Box, vertex: Tensor, initial_slope: float) -> tuple[Tensor, bool]:
    """Take one step on each of several disjoint samples, which together cost at most one full-data gradient.

    Returns the last vertex, and whether the samples were representative. `initial_slope` is the derivative along
    `vertex` at the origin.
    """
    data, (sample_count, sample_size) = objective.loader.data, _plan_samples(objective, box)
    if sample_count < _MIN_SAMPLE_COUNT or not isinstance(data, IndexableData):
        return vertex, False
    sample_indices = torch.randperm(data.size, generator=objective.create_generator("ascent")).split(sample_size)

    def evaluate_sample(index: int, point: Tensor) -> tuple[float, Tensor]:
        sample = copy.copy(objective)
        sample.loader = DeterministicLoader(data.select_subset(sample_indices[index].sort().values), objective.seed)
        try:
            return box.evaluate_point(sample, point)
        except BigbatchError:  # every label of this sample is ignored; a full-data pass raises any other error again
            return 0.0, torch.zeros_like(point)

    gradient_change = evaluate_sample(0, vertex)[1].sub_(evaluate_sample(0, torch.zeros_like(vertex))[1])
    curvature, change_norm = dot(gradient_change, vertex), float(gradient_change.abs_().sum())
    del gradient_change
    if not change_norm > _MIN_GRADIENT_CHANGE * initial_slope:  # nearly linear, so `vertex` is nearly optimal
        return vertex, False
    shift = _SUBSPACE_SHIFT if box.subspace else 0
    # Curvature is symmetric about the origin, so if it dominates, the gradient does not identify the higher side.
    starts = (vertex, -vertex) if curvature > _DOMINANT_CURVATURE * initial_slope else (vertex,)
    results = (ascent.run_stochastic_sign_ascent(evaluate_sample, sample_count, start, shift=shift) for start in starts)
    best = max(results, key=lambda result: result.mean_value)
    return best.vertex, best.is_representative


def _plan_samples(objective: Objective, box: _Box) -> tuple[int, int]:
    """Return the number and size of samples that hold whole BatchNorm groups and outweigh a step's fixed cost."""
    size, group_size = objective.loader.size, objective.settings.group or 1
    # Costs are in bytes of activations. A step passes over the weights several times, and more often in a subspace.
    step_bytes = _STEP_OVERHEAD_BYTES + objective.weights.nbytes * (2 if box.subspace else 1)
    min_size = max(
        2, int(step_bytes / objective.batcher.example_bytes), min(size // _MAX_SAMPLE_COUNT, _MAX_SAMPLE_SIZE)
    )
    sample_size = -(-min_size // group_size) * group_size
    return min(size // sample_size, _MAX_SAMPLE_COUNT), sample_size


def _draw_vertex(objective: Objective, like: Tensor, index: int) -> Tensor:
    return draw_rademacher(len(like), objective.create_generator("corner", index), like=like)


def _estimate_mean_increase(objective: Objective, box: _Box, tolerance: float, max_pairs: int) -> dict[str, Any]:
    def sample_increase(target: Objective, index: int) -> float:
        """An antithetic pair cancels the first-order term, which has zero mean and most of the variance."""
        offset, weights = box.compute_offset(objective.normal("average", index)), target.weights
        points: list[Callable[[], Point]] = [lambda: (weights + offset, {}), lambda: (weights - offset, {})]
        return float(target.scores(points)[0].mean()) - target.loss()

    increases: list[float] = []
    converged, stderr = False, math.nan
    with show_progress("Average sharpness", max_pairs) as advance:
        while len(increases) < max_pairs and not converged:
            increases.append(sample_increase(objective, len(increases)))
            advance(1)
            if len(increases) > 1:
                stderr = float(np.std(increases, ddof=1)) / math.sqrt(len(increases))
                converged = len(increases) >= 8 and bool(stderr <= tolerance * abs(np.mean(increases)))
    return _get_common_fields(objective) | {
        "value": np.mean(increases),
        "stderr": stderr,
        "status": "converged" if converged else "capped",
        "history": np.cumsum(increases) / np.arange(1, len(increases) + 1),
        "sampling_error": objective.sampling_error(lambda fold: sample_increase(fold, 0)),
    }


def _get_common_fields(objective: Objective) -> dict[str, Any]:
    return {"loss": objective.loss(), "weight_norm": compute_norm(objective.weights), "settings": objective.settings}
