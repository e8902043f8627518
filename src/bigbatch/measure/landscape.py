"""The loss along lines and over planes in weight space."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from bigbatch.core.errors import BigbatchError, make_unknown_name_error
from bigbatch.core.record import Array, Record
from bigbatch.measure.functional_model import Point
from bigbatch.measure.hessian import eigenvalues
from bigbatch.measure.objective import Objective, require_objective
from bigbatch.measure.result import Measurement, require_finite, require_integer, require_positive
from bigbatch.measure.vectors import compute_norm, dot
from bigbatch.measure.weights import Weights

MAX_POINTS = 250_000


class _Landscape(Measurement):
    """Accuracies are None unless the task is classification. A loss that overflowed is infinite or NaN."""

    loss: Array
    accuracy: Array | None
    test_loss: Array | None = None
    test_accuracy: Array | None = None


class Path(_Landscape):
    """`distance` is the length in weight space from alpha = 0 to alpha = 1."""

    alphas: Array
    kind: Literal["straight", "curved", "random"]
    distance: float


class Surface(_Landscape):
    """`loss[row, column]` is at `(x[column], y[row])`. `marks` holds the (x, y) of each model, in order."""

    x: Array
    y: Array
    kind: Literal["random", "eigenvectors", "models"]
    marks: Array


class Distance(Record):
    """The distance of the trainable weights from their initial values, in total and per parameter."""

    value: float
    initial_norm: float
    weight_norm: float
    by_parameter: dict[str, float]


def path(
    objective: Objective,
    other: Weights,
    *,
    alphas: ArrayLike | None = None,
    points: int = 25,
    curved: bool = False,
    test: Any = None,
) -> Path:
    """Loss and accuracy from the objective's model, at alpha = 0, to `other`, at alpha = 1.

    The straight path is (1 - alpha) a + alpha b, and the curved one cos(alpha π/2) a + sin(alpha π/2) b. Running
    statistics are interpolated linearly, with alpha clamped to [0, 1].

    Args:
        other: A model of the same architecture, its state dict, or a weights file.
        alphas: By default, `points` values from -1 to 2.
        test: Test data on which to score each point too.

    Example:
        >>> objective = Objective(torch.nn.Linear(4, 3), (torch.randn(100, 4), torch.randint(3, (100,))))
        >>> path(objective, torch.nn.Linear(4, 3), alphas=[0, 0.5, 1]).loss.shape
        (3,)
    """
    require_objective(objective)
    get_cost = objective.meter.start_interval()
    grid = _create_grid(-1, 2, points) if alphas is None else np.array(alphas, dtype=float)
    if grid.ndim != 1 or not 0 < len(grid) <= MAX_POINTS or not np.isfinite(grid).all():
        raise BigbatchError(f"alphas must be a list of 1 to {MAX_POINTS:,} finite numbers, such as [0, 0.5, 1].")
    models = [(objective.weights, {}), objective.model.read_point(other)]

    def create_point(alpha: float) -> Point:
        linear = (1 - alpha, alpha)
        coefficients = (math.cos(alpha * math.pi / 2), math.sin(alpha * math.pi / 2)) if curved else linear
        return _combine_models(objective, models, coefficients, linear)

    scores = _score_points(objective, test, create_point, grid[:, None], anchors=[[0], [1]])
    separation = compute_norm(models[1][0] - objective.weights)
    return Path(**scores, alphas=grid, kind="curved" if curved else "straight", distance=separation, cost=get_cost())


def line(objective: Objective, *, extent: float = 1.0, points: int = 25, test: Any = None) -> Path:
    """Loss and accuracy along a random direction, each filter of which has the norm of the model's own filter.

    Biases and normalization parameters are unchanged. Li et al. (2018), Visualizing the loss landscape of neural
    nets.
    """
    require_objective(objective)
    require_positive(extent=extent)
    get_cost = objective.meter.start_interval()
    grid, direction = _create_grid(-extent, extent, points), _draw_filter_normalized_direction(objective, 0)
    scores = _score_points(objective, test, partial(_displace_weights, objective, [direction]), grid[:, None], [[0]])
    return Path(**scores, alphas=grid, kind="random", distance=compute_norm(direction), cost=get_cost())


def surface(
    objective: Objective,
    *,
    directions: Literal["random", "eigenvectors"] = "random",
    extent: float | None = None,
    points: int = 25,
    test: Any = None,
) -> Surface:
    """Loss and accuracy on a `points` by `points` grid around the model.

    Args:
        directions: Two filter-normalized random directions, as in `line`, or the Hessian's top two unit eigenvectors.
        extent: The grid runs from -extent to extent. By default 1 for random directions, and for eigenvectors the
            distance at which the top eigenvalue alone would increase the loss by 1.
    """
    require_objective(objective)
    if directions not in ("random", "eigenvectors"):
        raise make_unknown_name_error("directions", directions, ["random", "eigenvectors"])
    require_positive(extent=1 if extent is None else extent)
    _require_points(points, 2)
    get_cost = objective.meter.start_interval()
    if directions == "random":
        axes, extent = [_draw_filter_normalized_direction(objective, axis) for axis in range(2)], extent or 1.0
    else:
        eigenpairs = eigenvalues(objective, k=2)
        axes = list(torch.from_numpy(eigenpairs.vectors).to(objective.weights))
        extent = extent or math.sqrt(2 / (abs(eigenpairs.value) or 2))
    grid = _create_grid(-extent, extent, points)
    create_point = partial(_displace_weights, objective, axes)
    scores = _score_points(objective, test, create_point, np.dstack(np.meshgrid(grid, grid)), anchors=[[0, 0]])
    return Surface(**scores, x=grid, y=grid, kind=directions, marks=[[0, 0]], cost=get_cost())


def plane(objective: Objective, second: Weights, third: Weights, *, points: int = 25, test: Any = None) -> Surface:
    """Loss and accuracy over the plane through three models. Both axes are Euclidean distances in weight space."""
    require_objective(objective)
    _require_points(points, 2)
    get_cost = objective.meter.start_interval()
    models = [(objective.weights, {}), objective.model.read_point(second), objective.model.read_point(third)]
    to_second, to_third = (weights - objective.weights for weights, _ in models[1:])
    second_x, third_distance = compute_norm(to_second), compute_norm(to_third)
    third_x = dot(to_second, to_third) / (second_x or 1)
    third_y = compute_norm(to_third.sub_(to_second, alpha=third_x / (second_x or 1)))
    if not second_x or third_y <= 1e-4 * third_distance:
        raise BigbatchError("the three models are collinear, so they do not span a plane. Use path instead.")

    def create_point(x: float, y: float) -> Point:
        third_weight = y / third_y
        second_weight = (x - third_weight * third_x) / second_x
        coefficients = (1 - second_weight - third_weight, second_weight, third_weight)
        return _combine_models(objective, models, coefficients, coefficients)

    marks = np.array([[0, 0], [second_x, 0], [third_x, third_y]])
    margin = np.ptp(marks, axis=0) / 4
    xs, ys = np.linspace(marks.min(0) - margin, marks.max(0) + margin, points).T
    scores = _score_points(objective, test, create_point, np.dstack(np.meshgrid(xs, ys)), anchors=marks)
    return Surface(**scores, x=xs, y=ys, kind="models", marks=marks, cost=get_cost())


def distance(objective: Objective, initial: Weights) -> Distance:
    """The Euclidean distance of the objective's trainable weights from `initial`."""
    require_objective(objective)
    initial_weights = objective.model.read_point(initial)[0]
    differences = objective.model.unflatten(objective.weights - initial_weights)
    distances = [compute_norm(difference.flatten()) for difference in differences]
    return Distance(
        value=math.hypot(*distances),
        initial_norm=compute_norm(initial_weights),
        weight_norm=compute_norm(objective.weights),
        by_parameter=dict(zip(objective.model.shapes, distances, strict=True)),
    )


def _require_points(points: int, dimensions: int) -> None:
    require_integer(2, points=points)
    if points**dimensions > MAX_POINTS:
        raise BigbatchError(
            f"points = {points:,} requires {points**dimensions:,} passes over the data, above the limit of "
            f"{MAX_POINTS:,}. Use at most {round(MAX_POINTS ** (1 / dimensions)):,}."
        )


def _create_grid(low: float, high: float, points: int) -> NDArray[Any]:
    _require_points(points, 1)
    return (low * np.arange(points)[::-1] + high * np.arange(points)) / (points - 1)  # unlike linspace, exact at 0


def _displace_weights(objective: Objective, directions: Sequence[Tensor], *step_sizes: float) -> Point:
    weights = objective.weights.add(directions[0], alpha=step_sizes[0])
    for direction, step_size in zip(directions[1:], step_sizes[1:], strict=True):
        weights.add_(direction, alpha=step_size)
    return weights, {}


def _combine_models(
    objective: Objective, models: Sequence[Point], coefficients: Sequence[float], buffer_coefficients: Sequence[float]
) -> Point:
    """Combine parameters linearly. Buffers get a convex combination, so that no variance becomes negative."""
    if len(models) == 2 and coefficients[0] == 1 - coefficients[1]:  # one pass over memory
        weights = models[0][0].lerp(models[1][0], coefficients[1])
    else:
        weights = models[0][0] * coefficients[0]
        for (flat, _), coefficient in zip(models[1:], coefficients[1:], strict=True):
            weights.add_(flat, alpha=coefficient)
    convex = np.clip(buffer_coefficients, 0, None)
    convex = convex / convex.sum()
    constants = {}
    for name in {name for _, overrides in models for name in overrides}:
        tensors = [overrides.get(name, objective.model.constants[name]) for _, overrides in models]
        factors = coefficients if name in objective.model.frozen_names else convex.tolist()
        if tensors[0].is_floating_point():
            constants[name] = torch.stack([c * tensor for c, tensor in zip(factors, tensors, strict=True)]).sum(0)
        else:
            constants[name] = tensors[convex.argmax()]
    return weights, constants


def _draw_filter_normalized_direction(objective: Objective, axis: int) -> Tensor:
    direction = objective.normal("direction", axis)
    pairs = list(zip(objective.model.unflatten(direction), objective.model.unflatten(objective.weights), strict=True))
    has_filters = any(weight.ndim > 1 for _, weight in pairs)
    for view, weight in pairs:
        if weight.ndim > 1:
            compute_filter_norms = partial(torch.linalg.vector_norm, dim=tuple(range(1, weight.ndim)), keepdim=True)
            view.mul_(compute_filter_norms(weight) / compute_filter_norms(view))
        else:
            view.mul_(0 if has_filters else weight.norm() / view.norm())
    return direction


def _score_points(
    objective: Objective, test: Any, create_point: Callable[..., Point], coordinates: NDArray[Any], anchors: Any
) -> Mapping[str, Any]:
    """Score `create_point(*row)` along the last axis of `coordinates`. The sampling error is measured at `anchors`."""
    rows = coordinates.reshape(-1, coordinates.shape[-1])
    points = [partial(create_point, *row) for row in rows]
    test_objective = None if test is None else objective.on(test)
    scores = {"": _score_origin_first(objective, points, np.flatnonzero(~rows.any(1)))}
    if test_objective:
        scores["test_"] = test_objective.scores(points)
    fields: dict[str, Any] = {"settings": objective.settings}
    for prefix, split_scores in scores.items():
        for name, values in zip(("loss", "accuracy"), split_scores, strict=True):
            fields[prefix + name] = None if values is None else values.reshape(coordinates.shape[:-1])
    errors = objective.sampling_error(lambda fold: fold.scores([partial(create_point, *row) for row in anchors])[0])
    return fields | {"sampling_error": None if errors is None else errors.max()}


def _score_origin_first(
    objective: Objective, points: Sequence[Callable[[], Point]], origin_indices: NDArray[Any]
) -> Sequence[NDArray[Any] | None]:
    """`objective.scores(points)`, after checking that the model's own loss is finite, if possible at no extra cost."""
    if not len(origin_indices) or len(points) == 1:
        objective.loss()
        return objective.scores(points)
    index = origin_indices[0]
    origin_scores = objective.scores([points[index]])
    require_finite(float(origin_scores[0][0]))
    pairs = zip(objective.scores([*points[:index], *points[index + 1 :]]), origin_scores, strict=True)
    return [None if rest is None or origin is None else np.insert(rest, index, origin) for rest, origin in pairs]
