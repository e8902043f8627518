import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import bigbatch as bb


@pytest.fixture
def mlp_problem(mlp, data, compute_reference):
    model = mlp(hidden=12)
    return (
        model,
        bb.Objective(model, data),
        compute_reference(model, lambda m: cross_entropy(m(data[0].double()), data[1]))[2],
    )


@pytest.mark.parametrize(("which", "basis_size"), [("top", None), ("bottom", None), ("top", 9)])
def test_eigenpairs_match_dense_hessian(which, basis_size, mlp_problem):
    _, objective, hessian = mlp_problem
    memory = basis_size and basis_size * objective.weights.nbytes
    result = bb.eigenvalues(objective, k=5, which=which, memory=memory)
    expected = np.linalg.eigvalsh(hessian)[:: -1 if which == "top" else 1]
    assert result.converged
    assert result.memory <= (memory or np.inf)
    np.testing.assert_allclose(result.values, expected[:5], rtol=0.01)
    np.testing.assert_allclose(result.vectors @ result.vectors.T, np.eye(5), atol=1e-5)
    residuals = np.linalg.norm(result.vectors @ hessian.numpy() - result.values[:, None] * result.vectors, axis=1)
    np.testing.assert_allclose(result.residuals, residuals, atol=1e-5)


@pytest.mark.parametrize(
    "spectrum",
    [
        [38.9, 1, -87.5],
        [5, 5, 5, 3, 3, *np.linspace(0, 2, 200)],
        [5, 4.95, 4.9, 4, *np.linspace(-9, 2, 200)],
        [2.0] * 30,
        [0.0] * 30,
        [-1, -1, -2, *np.linspace(-9, -3, 50)],
        [3, 2, *[1] * 20_000],
    ],
    ids=["negative dominant", "repeated", "close", "identity", "zero", "negative", "outliers"],
)
@pytest.mark.parametrize("k", [1, 3, 5])
def test_eigenvalues_of_difficult_spectra(spectrum, k, build_quadratic):
    k = min(k, len(spectrum))
    result = bb.eigenvalues(build_quadratic(torch.tensor(spectrum).float(), torch.ones(len(spectrum))), k=k)
    assert result.converged
    np.testing.assert_allclose(result.values, sorted(spectrum)[::-1][:k], rtol=0.011, atol=1e-6)


def test_eigenvalue_limits_are_enforced(mlp_problem):
    objective = mlp_problem[1]
    assert not bb.eigenvalues(objective, k=3, max_products=4).converged
    for options, message in ({"k": 100}, "exceeds the model's 99"), ({"k": 0}, "k = 0"), ({"memory": 9}, "1,980 bytes"):
        with pytest.raises(bb.BigbatchError, match=message):
            bb.eigenvalues(objective, **options)


def test_adam_preconditioned_eigenvalue_and_stability_limit(mlp, data, compute_reference):
    model = mlp()
    adam = torch.optim.Adam([{"params": model[0].parameters(), "lr": 0.005}, {"params": model[2].parameters()}], 0.01)
    with pytest.raises(bb.BigbatchError, match="no second moments"):
        bb.eigenvalues(bb.Objective(model, data), adam=adam)
    for _ in range(3):
        adam.zero_grad()
        cross_entropy(model(data[0]), data[1]).backward()
        adam.step()
    hessian = compute_reference(model, lambda model: cross_entropy(model(data[0].double()), data[1]))[2]
    moments = {name: adam.state[p]["exp_avg_sq"] / (1 - 0.999**3) for name, p in model.named_parameters()}
    inverse_preconditioner = 1 / (torch.cat([moment.flatten() for moment in moments.values()]).sqrt() + 1e-8)
    lr_ratios = torch.tensor([0.5] * 25 + [1] * 18)
    for adam_argument, scale, limit in (
        (adam, inverse_preconditioner * lr_ratios, pytest.approx(3800)),
        (moments, inverse_preconditioner, None),
    ):
        result = bb.eigenvalues(bb.Objective(model, data), adam=adam_argument)
        assert result.value == pytest.approx(float(torch.linalg.eigvals(scale[:, None] * hessian).real.max()), rel=0.01)
        assert result.stability_limit == limit


def test_trace_is_exact_for_small_model(mlp_problem):
    assert bb.trace(mlp_problem[1]).value == pytest.approx(float(mlp_problem[2].trace()), rel=1e-5)


def test_trace_stderr_is_calibrated(mlp, compute_reference):
    model, x, y = mlp(), torch.randn(256, 4), torch.randint(3, (256,)).sort().values
    criterion = nn.CrossEntropyLoss(torch.tensor([0.2, 1, 5]).double())
    expected = float(compute_reference(model, lambda model: criterion(model(x.double()), y))[2].trace())
    results = [bb.trace(bb.Objective(model, (x, y), criterion, seed=seed), max_passes=4) for seed in range(12)]
    assert 0.6 < np.sqrt(np.mean([((result.value - expected) / result.stderr) ** 2 for result in results])) < 1.6
    assert not any(result.converged for result in results)


def test_trace_deflates_large_eigenvalues(build_quadratic):
    spectrum = torch.cat([torch.tensor([900.0, 500, -300]), torch.rand(397)])
    rotation = torch.linalg.qr(torch.randn(400, 400)).Q
    result = bb.trace(build_quadratic(rotation * spectrum @ rotation.T, torch.ones(400)))
    assert result.converged
    assert len(result.history) < 30  # without deflation it takes about 10,000 probes
    assert abs(result.value - float(spectrum.sum())) < 3 * result.stderr < 0.03 * result.value


@pytest.mark.parametrize("size", [12, 20])
def test_trace_at_tight_tolerance_in_low_dimension(build_quadratic, size):
    root = torch.randn(size, size)
    hessian = root @ root.T
    result = bb.trace(build_quadratic(hessian, torch.ones(size)), tolerance=1e-4)
    assert result.value == pytest.approx(float(hessian.trace()), rel=1e-3)


def test_density_matches_spectrum_moments(build_quadratic):
    spectrum = torch.cat([torch.randn(3000), torch.tensor([-6.0, 20.0])])
    result = bb.density(build_quadratic(spectrum, torch.ones(3002)), steps=30)
    assert np.trapezoid(result.density, result.grid) == pytest.approx(1, abs=1e-3)
    assert result.weights @ result.nodes**2 == pytest.approx(float(spectrum.square().mean()), rel=0.15)
    np.testing.assert_allclose(result.nodes[[0, -1]], [-6, 20], rtol=1e-3)
    assert np.isfinite(bb.density(build_quadratic(torch.zeros(3), torch.ones(3))).density).all()


@pytest.mark.parametrize("name", ["eigenvalues", "sharpness", "trace"])
def test_sampling_error_is_calibrated(name, mlp):
    model, data = mlp(hidden=2), (torch.randn(2000, 4), torch.randint(3, (2000,)))
    expected = getattr(bb, name)(bb.Objective(model, data))
    results = [getattr(bb, name)(bb.Objective(model, data, sample=200, seed=seed)) for seed in range(8)]
    z_scores = [(result.value - expected.value) / np.hypot(result.sampling_error, 1e-9) for result in results]
    assert expected.sampling_error is None
    assert (results[0].settings.examples, results[0].settings.population) == (200, 2000)
    assert 0.15 < np.sqrt(np.mean(np.square(z_scores))) < 2
