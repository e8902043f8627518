import copy
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import bigbatch as bb


@torch.no_grad()
def compute_scores(model, data, weights=None):
    if weights is not None:
        vector_to_parameters(weights, (model := copy.deepcopy(model)).parameters())
    output = model(data[0])
    return cross_entropy(output, data[1]).item(), (output.argmax(1) == data[1]).float().mean().item()


def flatten_parameters(model):
    return parameters_to_vector(model.parameters()).detach()


@pytest.mark.parametrize("curved", [False, True])
def test_path_matches_plain_loop(curved, mlp, data):
    first, second, test = mlp(nn.BatchNorm1d(5)), mlp(nn.BatchNorm1d(5)), (data[0][:20] + 1, data[1][:20])
    result = bb.path(bb.Objective(first, data), second, curved=curved, test=test)
    np.testing.assert_array_equal(result.alphas[[0, 8, 16, 24]], [-1, 0, 1, 2])
    for index, alpha in enumerate(result.alphas):
        a, b = (math.cos(alpha * math.pi / 2), math.sin(alpha * math.pi / 2)) if curved else (1 - alpha, alpha)
        weights = a * flatten_parameters(first) + b * flatten_parameters(second)
        assert (result.loss[index], result.accuracy[index]) == pytest.approx(
            compute_scores(first, data, weights), rel=1e-4
        )
        assert (result.test_loss[index], result.test_accuracy[index]) == pytest.approx(
            compute_scores(first, test, weights), rel=1e-4
        )


def test_path_endpoints_match_models_and_variances_stay_positive(mlp, data):
    first, second = (mlp(nn.BatchNorm1d(5)).eval() for _ in range(2))
    first[0].requires_grad_(False)
    second[1].running_var.fill_(0.01)
    result = bb.path(bb.Objective(first, data, batchnorm="running"), second, alphas=[-1, 0, 1, 2])
    assert np.isfinite(result.loss).all()
    assert result.loss[1:3] == pytest.approx(
        [compute_scores(first, data)[0], compute_scores(second, data)[0]], rel=1e-5
    )


def test_directions_are_filter_normalized(data):
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 3))
    result = bb.surface(bb.Objective(model, data), points=5)
    line = bb.line(bb.Objective(model, data), points=5)
    assert result.loss[2, 2] == pytest.approx(compute_scores(model, data)[0])
    np.testing.assert_allclose(result.loss[2], line.loss, rtol=1e-5)
    assert line.distance == pytest.approx(math.hypot(*(model[index].weight.norm().item() for index in (0, 3))))
    model[0].weight.data *= torch.arange(1.0, 7)[:, None]
    np.testing.assert_allclose(bb.surface(bb.Objective(model, data), points=5).loss, result.loss, rtol=1e-3)


def test_surface_along_eigenvectors(build_quadratic):
    result = bb.surface(build_quadratic(torch.tensor([1.0, 8, 2]), torch.zeros(3)), directions="eigenvectors", points=3)
    np.testing.assert_allclose(result.loss, (8 * result.x**2 + 2 * result.y[:, None] ** 2) / 2, atol=1e-5)
    assert result.accuracy is None


def test_plane_through_three_models(build_quadratic):
    others = [{"0": torch.tensor(point)} for point in ([2.0, 0, 1], [1.0, 3, 1])]
    objective = build_quadratic(torch.tensor([1.0, 4, 2]), torch.tensor([0.0, 0, 1]))
    result = bb.plane(objective, *others, points=4)
    np.testing.assert_allclose(result.marks, [[0, 0], [2, 0], [1, 3]])
    np.testing.assert_allclose(result.loss, (result.x**2 + 4 * result.y[:, None] ** 2 + 2) / 2, rtol=1e-5)
    with pytest.raises(bb.BigbatchError, match="collinear"):
        bb.plane(objective, others[0], others[0])


def test_each_point_costs_one_forward_pass(mlp, data):
    objective = bb.Objective(mlp(), data)
    assert bb.path(objective, mlp()).cost.work == pytest.approx(25 * 64 / 3)
    assert bb.surface(objective, points=3).cost.work == pytest.approx(9 * 64 / 3)


@pytest.mark.parametrize("alphas", [[-1, 0, 1], [0], [0.5, 1]])
def test_non_finite_loss_at_the_model_is_rejected(alphas, mlp, data):
    data[0][40] = math.nan
    with pytest.raises(bb.BigbatchError, match="loss is nan"):
        bb.path(bb.Objective(mlp(), data), mlp(), alphas=alphas)


def test_distance_is_euclidean(mlp, data):
    first, second = mlp(), mlp()
    assert bb.distance(bb.Objective(first, data), second).value == pytest.approx(
        (flatten_parameters(first) - flatten_parameters(second)).norm()
    )


def test_invalid_input_is_rejected(mlp, data):
    objective = bb.Objective(mlp(), data)
    with pytest.raises(bb.BigbatchError, match=r"'0.weight' is of shape \(5, 4\) in the model and .*\(6, 4\)"):
        bb.path(objective, mlp(hidden=6))
    with pytest.raises(bb.BigbatchError, match="different shapes"):
        bb.path(objective, nn.Sequential(*mlp(), nn.Linear(3, 3)))
    with pytest.raises(bb.BigbatchError, match="10,000,000,000 passes"):
        bb.surface(objective, points=100_000)
