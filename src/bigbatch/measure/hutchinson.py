"""Estimates the Hessian trace as v'Hv, with an independent Rademacher probe v for each batch."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from bigbatch.core.record import Array
from bigbatch.measure.derivatives import GradientGraph, accumulate_cached_hvps, accumulate_hvps
from bigbatch.measure.objective import Objective
from bigbatch.measure.result import HVP_WORK, require_finite
from bigbatch.measure.vectors import dot, dot_row_pairs, dot_rows, draw_rademacher
from bigbatch.runtime import distributed, memory
from bigbatch.runtime.progress import show_progress

_TARGET_BATCH_COUNT, _BATCH_SIZE_RANGE = 16, (32, 512)
_MIN_DEGREES_OF_FREEDOM = 12
_SKETCH_SIZE, _MAX_DEFLATIONS, _MAX_DEFLATION_BYTES = 8, 3, 1 << 30


def estimate_trace(objective: Objective, tolerance: float, max_passes: int) -> tuple[list[float], float, bool]:
    """The estimate after each pass, its standard error, and whether two standard errors are within `tolerance`.

    Most of the variance comes from the few largest eigenvalues, whose eigenvectors the first products nearly span.
    So if convergence is slow, the trace in that span is computed exactly and later probes are projected out of it.
    Meyer et al. (2021), Hutch++.
    """
    max_basis_size = min(_SKETCH_SIZE * _MAX_DEFLATIONS, objective.dimension)
    required_bytes = 3 * max_basis_size * objective.weights.nbytes
    can_deflate = required_bytes <= min(
        _MAX_DEFLATION_BYTES, distributed.broadcast_object(memory.get_available_bytes(objective.device)) // 4
    )
    basis, basis_trace, previous_stderr = objective.weights.new_empty(0, objective.dimension), 0.0, math.inf
    estimates: list[Array] = []  # one array of per-batch terms for each pass since the last deflation
    sketches = objective.weights.new_zeros(_SKETCH_SIZE, objective.dimension) if can_deflate else None
    history: list[float] = []
    graphs: list[tuple[int, GradientGraph]] = []
    with show_progress("Trace", max_passes) as advance:
        while True:
            if len(history) == 2:  # caching pays off only over many passes
                graphs = objective.kept_graphs(_choose_batch_size(objective))
            draw_probe = partial(_draw_probe, objective, basis, len(history))
            first_row = sum(map(len, estimates))
            estimates.append(_compute_quadratic_forms(objective, draw_probe, graphs, sketches, first_row))
            history.append(basis_trace + float(np.mean(estimates, axis=0).sum()))
            advance(1)
            stderr, degrees_of_freedom = _compute_stderr(estimates)
            target_stderr, remaining_passes = tolerance * abs(history[-1]) / 2, max_passes - len(history) - len(basis)
            converged = degrees_of_freedom >= _MIN_DEGREES_OF_FREEDOM and stderr <= target_stderr
            if converged or remaining_passes <= 0:
                return history, stderr, converged
            if sketches is None or sum(map(len, estimates)) < _SKETCH_SIZE or len(estimates) < 2:
                continue
            pass_stderr = stderr * math.sqrt(len(estimates))
            is_slow = pass_stderr > target_stderr * math.sqrt(len(estimates) + 3 * _SKETCH_SIZE)
            if is_slow and remaining_passes > 3 * _SKETCH_SIZE and pass_stderr < 0.7 * previous_stderr:
                previous_size = len(basis)
                basis = torch.linalg.qr(torch.cat([basis, distributed.all_reduce_sum(sketches)]).T).Q.T.contiguous()
                rows = basis[previous_size:]
                basis_trace += sum(dot_row_pairs(rows, objective.compute_hvps(rows, [graph for _, graph in graphs])))
                estimates, previous_stderr = [], pass_stderr
                sketches = sketches.zero_() if len(basis) < max_basis_size else None
                advance(_SKETCH_SIZE)


def estimate_trace_coarsely(objective: Objective) -> float:
    """The estimate from a single pass."""
    empty_basis = objective.weights.new_empty(0, objective.dimension)
    return float(_compute_quadratic_forms(objective, partial(_draw_probe, objective, empty_basis, 0)).sum())


def _compute_stderr(estimates: Sequence[Array]) -> tuple[float, int]:
    """The standard error and its degrees of freedom, from each batch's variance between passes."""
    pass_count, batch_count = len(estimates), len(estimates[0])
    if pass_count > 1:
        return math.sqrt(np.var(estimates, axis=0, ddof=1).sum() / pass_count), batch_count * (pass_count - 1)
    # After one pass only the variance between batches is available, which is an upper bound.
    return float(estimates[0].std()) * batch_count / math.sqrt(max(1, batch_count - 1)), batch_count - 1


def _choose_batch_size(objective: Objective) -> int:
    return int(np.clip(objective.loader.size // _TARGET_BATCH_COUNT, *_BATCH_SIZE_RANGE))


def _draw_probe(objective: Objective, basis: Tensor, pass_index: int, batch_index: int) -> Tensor:
    """A Rademacher vector, projected onto the orthogonal complement of the rows of `basis`."""
    generator = objective.create_generator("trace", pass_index, batch_index)
    probe = draw_rademacher(objective.dimension, generator, like=basis)
    return probe.addmv_(basis.T, dot_rows(basis, probe), alpha=-1) if len(basis) else probe


def _compute_quadratic_forms(
    objective: Objective,
    get_vector: Callable[..., Tensor],
    graphs: Sequence[tuple[int, GradientGraph]] = (),
    sketches: Tensor | None = None,
    first_row: int = 0,
) -> Array:
    """Each batch's term of v'Hv, with v = `get_vector(batch_index)`.

    Each batch's Hv is also added to a row of `sketches`, cyclically from `first_row`. The probes are independent, so
    a sum over a few batches has the same signal-to-noise ratio as one over a whole pass.
    """
    terms: dict[int, float] = defaultdict(float)
    hvp, count = torch.empty_like(objective.weights), 0.0
    indexed_batches = objective.parts(HVP_WORK, _choose_batch_size(objective))  # records the cost even if unread
    with objective.at(objective.weights, order=2) as evaluator:
        for index, graph_or_batch in graphs or indexed_batches:
            vector = get_vector(index)
            if graphs:
                count += accumulate_cached_hvps(evaluator, graph_or_batch, [vector], [hvp.zero_()])
            else:
                count += accumulate_hvps(evaluator, (index, graph_or_batch), [vector], [hvp.zero_()])
            terms[index] += dot(vector, hvp)
            if sketches is not None:
                sketches[(first_row + index) % len(sketches)].add_(hvp)
    all_terms = np.array(
        [term for _, term in sorted(chain.from_iterable(distributed.all_gather_object(list(terms.items()))))]
    )
    all_terms /= objective.denominator(float(objective.add_up(count)))
    require_finite(all_terms.sum(), "Hessian-vector product")
    return all_terms
