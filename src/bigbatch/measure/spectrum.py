"""The trace and the spectral density of the Hessian."""

import math
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from bigbatch.core.record import Array
from bigbatch.measure import hutchinson, lanczos
from bigbatch.measure.objective import Objective, require_objective
from bigbatch.measure.result import Measurement, require_integer, require_positive
from bigbatch.runtime.progress import show_progress

_MAX_EXACT_DIMENSION, _MAX_EXACT_EXAMPLES = 300, 4096
_GRID_SIZE = 1024
_MAX_PROBE_BLOCK_BYTES = 192 << 20


class Trace(Measurement):
    """`history` is the estimate after each probe."""

    value: float
    stderr: float
    converged: bool
    history: Array


class Density(Measurement):
    """
    Attributes:
        grid, density: The density of eigenvalues, smoothed by a Gaussian of standard deviation `width`. It integrates
            to one.
        stderr: Its standard error over the probes.
        nodes, weights: The quadrature before smoothing: the mean of f over the eigenvalues is about
            `weights @ f(nodes)`.
    """

    grid: Array
    density: Array
    stderr: Array
    nodes: Array
    weights: Array
    width: float
    steps: int
    probes: int


def trace(objective: Objective, *, tolerance: float = 0.02, max_passes: int = 300) -> Trace:
    """The sum of the Hessian's eigenvalues, by Hutchinson's estimate v'Hv with Rademacher vectors v.

    Each batch gets an independent v, so one pass equals many probes. If convergence is slow, the largest eigenvalues
    are deflated and summed exactly. It stops when two standard errors are within the fraction `tolerance` of the
    value. For a tiny model and data set, it sums the diagonal exactly.

    Example:
        >>> objective = Objective(torch.nn.Linear(4, 3), (torch.randn(100, 4), torch.randint(3, (100,))))
        >>> trace(objective).converged
        True
    """
    require_objective(objective)
    require_positive(tolerance=tolerance)
    require_integer(2, max_passes=max_passes)
    get_cost = objective.meter.start_interval()
    if objective.dimension <= min(max_passes, _MAX_EXACT_DIMENSION) and objective.loader.size <= _MAX_EXACT_EXAMPLES:
        hessian = objective.hessian()
        diagonal = np.array([float(hessian(unit)[index]) for index, unit in enumerate(torch.eye(objective.dimension))])
        history, converged = [float(diagonal.sum())], True
        stderr = 10 * torch.finfo(objective.weights.dtype).eps * float(np.abs(diagonal).sum())
    else:
        history, stderr, converged = hutchinson.estimate_trace(objective, tolerance, max_passes)
    return Trace(
        value=history[-1],
        stderr=stderr,
        converged=converged,
        history=history,
        sampling_error=objective.sampling_error(hutchinson.estimate_trace_coarsely),
        settings=objective.settings,
        cost=get_cost(),
    )


def density(objective: Objective, *, steps: int = 64, probes: int = 4, width: float | None = None) -> Density:
    """The density of the Hessian's eigenvalues, by stochastic Lanczos quadrature: `steps` products for each probe.

    `width` is the kernel width, by default 1/200 of the spectrum's range. The sampling error is that of the mean
    eigenvalue.

    Ghorbani et al. (2019), An investigation into neural net optimization via Hessian eigenvalue density.
    """
    require_objective(objective)
    require_integer(2, steps=steps, probes=probes)
    require_positive(width=1 if width is None else width)
    get_cost = objective.meter.start_interval()
    steps = min(steps, 2 * objective.dimension)
    with show_progress("Density", steps * probes) as advance:
        hessian = objective.hessian()

        def apply_operator(vectors: Tensor) -> Tensor:
            advance(len(vectors))
            return hessian(vectors)

        rules = []
        # The probes of a block share each forward and backward pass.
        for block in batched(range(probes), max(1, _MAX_PROBE_BLOCK_BYTES // objective.weights.nbytes)):
            starts = torch.stack([objective.normal("density", index) for index in block])
            rules += lanczos.compute_quadratures(apply_operator, starts, steps)
    nodes, weights = map(np.concatenate, zip(*rules, strict=True))
    width = width or max(np.ptp(nodes), 1e-2 * np.abs(nodes).max()) / 200 or 1.0
    grid = np.linspace(nodes.min() - 5 * width, nodes.max() + 5 * width, _GRID_SIZE)
    curves = [np.exp(-(((grid[:, None] - centers) / width) ** 2) / 2) @ masses for centers, masses in rules]
    smoothed = np.array(curves) / (width * math.sqrt(2 * math.pi))
    return Density(
        grid=grid,
        density=smoothed.mean(0),
        stderr=smoothed.std(0, ddof=1) / math.sqrt(probes),
        nodes=np.sort(nodes),
        weights=weights[np.argsort(nodes)] / probes,
        width=width,
        steps=steps,
        probes=probes,
        sampling_error=objective.sampling_error(lambda fold: hutchinson.estimate_trace_coarsely(fold) / fold.dimension),
        settings=objective.settings,
        cost=get_cost(),
    )
