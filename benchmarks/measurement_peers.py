"""The peers of each measurement.

A peer is a function of a problem and a Recorder. It returns its value, or records its estimate after each unit of work,
so that one run shows the least work that would have been accurate enough.
"""

import math
import time
from dataclasses import dataclass

import numpy as np
import torch
from scipy.linalg import eigh_tridiagonal
from scipy.optimize import Bounds, minimize
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from bigbatch.measure.vectors import dot
from bigbatch.runtime.device import synchronize

# The module that each peer needs.
MODULES = {"PyHessian": "pyhessian", "curvlinops": "curvlinops", "hessian-eigenthings": "hessian_eigenthings"}
EPSILON, STEPS, PROBES, PATH_POINTS, SURFACE_POINTS = 1e-3, 32, 2, 25, 11
MAX_LANCZOS_STEPS, MIN_SAMPLE_COUNT = 150, 16
MAX_CPU_GRADIENT_BYTES, MAX_GPU_GRADIENT_BYTES = 1 << 30, 1 << 33  # for one batch of per-example gradients


class Criterion(nn.CrossEntropyLoss):
    def forward(self, output, target):
        return super().forward(output.flatten(0, -2), target.flatten())


@dataclass
class BenchmarkProblem:
    """A trained model in evaluation mode, the only mode that PyHessian and vmap support, and its data."""

    model: nn.Module
    other: nn.Module
    x: torch.Tensor
    y: torch.Tensor
    batch_size: int
    reference: np.ndarray | None = None
    tolerance: float = 0.0

    def get_batches(self):
        return list(zip(self.x.split(self.batch_size), self.y.split(self.batch_size), strict=True))

    def get_weights(self):
        return parameters_to_vector(self.model.parameters()).detach()

    def compute_loss(self, model=None, backward=False):
        total = 0.0
        for x, y in self.get_batches():
            with torch.set_grad_enabled(backward):
                loss = Criterion()((model or self.model)(x), y) * (len(x) / len(self.x))
            if backward:
                loss.backward()
            total += loss.detach()
        return float(total)

    def compute_loss_and_gradient(self):
        self.model.zero_grad()
        return self.compute_loss(backward=True), parameters_to_vector(p.grad for p in self.model.parameters())

    def choose_batch_size(self):
        """Quadruple `batch_size`, at most three times, while that makes a gradient 5% faster per example."""

        def time_example(size):
            durations = []
            for _ in range(2):
                start_time = time.perf_counter()
                Criterion()(self.model(self.x[:size]), self.y[:size]).backward()
                synchronize(self.x.device)
                durations.append(time.perf_counter() - start_time)
            return min(durations) / size

        seconds = math.inf
        for size in (self.batch_size << shift for shift in (0, 2, 4, 6)):
            previous_seconds = seconds
            if size > len(self.x) or (seconds := time_example(size)) > 0.95 * previous_seconds:
                break
            self.batch_size = size
        self.model.zero_grad()


def warm_up(problem):
    with sdpa_kernel(SDPBackend.MATH):
        parameters, loss = list(problem.model.parameters()), Criterion()(problem.model(problem.x[:2]), problem.y[:2])
        torch.autograd.grad(torch.autograd.grad(loss, parameters, create_graph=True), parameters, parameters)


def run_scipy_sharpness(problem, _, subspace=None):
    """The paper's method. A subspace uses a dense Rademacher matrix."""
    weights, matrix = problem.get_weights(), None
    coordinates = weights
    if subspace:
        matrix = torch.empty(len(weights), subspace, device=weights.device).bernoulli_().mul_(2).sub_(1)
        coordinates = torch.linalg.solve(matrix.T @ matrix, weights @ matrix)
    radius, losses = (EPSILON * (coordinates.abs() + 1)).cpu().numpy(), []

    def evaluate_negated(step):
        step = torch.tensor(step).to(weights)
        vector_to_parameters(weights + (matrix @ step if subspace else step), problem.model.parameters())
        loss, gradient = problem.compute_loss_and_gradient()
        losses.append(loss)
        return -loss, -(gradient @ matrix if subspace else gradient).double().cpu().numpy()

    box = Bounds(-radius, radius)
    minimize(evaluate_negated, np.zeros(len(radius)), jac=True, method="L-BFGS-B", bounds=box, options={"maxiter": 10})
    return 100 * (max(losses) - losses[0]) / (1 + losses[0])


def build_pyhessian(problem):
    """With a single batch it caches the gradient graph, which is its fastest mode."""
    import pyhessian

    problem.model.zero_grad()
    return pyhessian.hessian(problem.model, Criterion(), data=(problem.x, problem.y), cuda=problem.x.is_cuda)


def build_curvlinops(problem):
    import curvlinops

    parameters = list(problem.model.parameters())
    return curvlinops.HessianLinearOperator(
        problem.model,
        Criterion(),
        parameters,
        problem.get_batches(),
        check_deterministic=False,
        num_data=len(problem.x),
    )


def build_eigenthings(problem):
    from hessian_eigenthings import HessianOperator, supervised_loss

    return HessianOperator(problem.model, problem.get_batches(), supervised_loss(Criterion()))


def monitor_lanczos(multiply, k, recorder):
    """Wrap the Hessian-vector product of a Lanczos solver, to record the top `k` Ritz values after each call."""
    diagonal, off_diagonal = [], [0.0]

    def multiply_and_record(vector):
        product = multiply(vector)
        with recorder.pause_clock():
            v, hv = torch.as_tensor(vector).flatten(), torch.as_tensor(product).flatten()
            if abs(dot(v, v) - 1) > 0.01:  # ARPACK first multiplies its unnormalized start vector
                return product
            diagonal.append(dot(v, hv))
            off_diagonal.append(math.sqrt(max(0, dot(hv, hv) - diagonal[-1] ** 2 - off_diagonal[-1] ** 2)))
            if len(diagonal) >= k:
                values, vectors = eigh_tridiagonal(diagonal, off_diagonal[1:-1])
                residuals = np.abs(off_diagonal[-1] * vectors[-1] / values)
                recorder.record_value(values[::-1][:k], residuals[-k:].max())
        return product

    return multiply_and_record


def run_eigenthings_top(problem, recorder, k):
    from hessian_eigenthings import lanczos

    operator = build_eigenthings(problem)
    operator.matvec = monitor_lanczos(operator.matvec, k, recorder)
    lanczos(operator, k=k, max_iter=MAX_LANCZOS_STEPS, which="LA", reorthogonalize=True, seed=0)


def run_curvlinops_top(problem, recorder, k):
    """ARPACK, with a basis that is large enough to need no restart."""
    operator = build_curvlinops(problem).to_scipy()
    monitored = LinearOperator(operator.shape, monitor_lanczos(operator.matvec, k, recorder), dtype=np.float32)
    start_vector = np.random.default_rng(0).standard_normal(operator.shape[0], dtype=np.float32)
    eigsh(monitored, k, which="LA", v0=start_vector, ncv=4 * k + 16, return_eigenvectors=False)


def compute_relative_bound(samples, population=math.inf):
    """Return two standard errors of the mean of `samples`, relative to that mean."""
    if len(samples) < min(MIN_SAMPLE_COUNT, population):
        return math.inf
    variance = np.var(samples, ddof=1) / len(samples) * (1 - len(samples) / population)
    return 2 * math.sqrt(variance) / abs(np.mean(samples))


def run_pyhessian_trace(problem, recorder):
    hessian, estimates = build_pyhessian(problem), []
    while True:
        estimates += hessian.trace(maxIter=1)
        recorder.record_value(np.mean(estimates), compute_relative_bound(estimates))


def run_curvlinops_trace(problem, recorder):
    """XTrace is not incremental and gives no error bound, so each product count is timed by itself, under two seeds."""
    from curvlinops import xtrace

    for product_count in (16, 48, 144, 432):
        errors = []
        while len(errors) < 2 and max(errors, default=0) <= problem.tolerance:
            recorder.set_clock(0)
            value = float(xtrace(build_curvlinops(problem), product_count))
            errors.append(abs(value / problem.reference - 1))
        recorder.record_value(value, max(errors))


def run_pyhessian_density(problem, _):
    """PyHessian calls the removed `torch.eig`, so patch it in."""

    def compute_eig(matrix, eigenvectors):
        values, vectors = torch.linalg.eigh(matrix)
        return values[:, None], vectors

    torch.eig = compute_eig
    return np.max(build_pyhessian(problem).density(iter=STEPS, n_v=PROBES)[0])


def run_eigenthings_density(problem, _):
    from hessian_eigenthings import spectral_density

    result = spectral_density(build_eigenthings(problem), num_runs=PROBES, lanczos_steps=STEPS, num_grid_points=1024)
    return float(result.raw_eigenvalues.max())


def run_curvlinops_density(problem, _):
    from curvlinops.papyan2020traces.spectrum import fast_lanczos

    operator = build_curvlinops(problem)
    return max(float(fast_lanczos(operator, STEPS)[0].max()) for _ in range(PROBES))


def run_plain_path(problem, _):
    start, end, losses = problem.get_weights(), parameters_to_vector(problem.other.parameters()).detach(), []
    for alpha in np.linspace(-1, 2, PATH_POINTS):
        vector_to_parameters(start.lerp(end, alpha), problem.model.parameters())
        losses.append(problem.compute_loss())
    return losses


def run_plain_surface(problem, _):
    start, losses = problem.get_weights(), []
    first, second = torch.randn(2, len(start), device=start.device) * start.std()
    for y in np.linspace(-1, 1, SURFACE_POINTS):
        for x in np.linspace(-1, 1, SURFACE_POINTS):
            vector_to_parameters(start + x * first + y * second, problem.model.parameters())
            losses.append(problem.compute_loss())
    return losses[len(losses) // 2]


def run_vmap_noise(problem, recorder):
    """The gradient of all the data, then per-example gradients of a growing random sample."""
    parameters = {name: parameter.detach() for name, parameter in problem.model.named_parameters()}
    gradient = problem.compute_loss_and_gradient()[1]
    squared_gradient, ratios = dot(gradient, gradient), []

    def compute_loss(parameters, x, y):
        return Criterion()(functional_call(problem.model, parameters, x[None]), y[None])

    max_size, max_bytes = (256, MAX_GPU_GRADIENT_BYTES) if gradient.is_cuda else (32, MAX_CPU_GRADIENT_BYTES)
    for indices in torch.randperm(len(problem.x)).split(min(max_size, max_bytes // gradient.nbytes)):
        gradients = vmap(grad(compute_loss), (None, 0, 0))(parameters, problem.x[indices], problem.y[indices])
        # Reducing each row first keeps a float32 norm of 1e8 entries accurate.
        squared_norms = sum(
            torch.linalg.vector_norm(rows.reshape(len(rows), rows.shape[1], -1), dim=2).square().sum(1)
            for rows in gradients.values()
        )
        ratios += (squared_norms / squared_gradient - 1).tolist()
        del gradients
        recorder.record_value(np.mean(ratios), compute_relative_bound(ratios, len(problem.x)))
