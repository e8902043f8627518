"""Infer the denominator of a user's mean loss, by testing which one makes the loss invariant to splitting a batch."""

import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bigbatch.core import batches
from bigbatch.core.batches import Batch
from bigbatch.core.batchnorm import find_batchnorm_layers
from bigbatch.core.errors import BigbatchError
from bigbatch.core.forward import get_target
from bigbatch.core.loss import IGNORE_INDEX, CriterionLoss, FunctionLoss, LabelCounter, LossCallRecorder

_ROUNDING_ERROR, _TOLERANCE = 3e-7, 1e-5
_COUPLED_TOLERANCE = 0.25  # when BatchNorm couples examples; still distinguishes a sum from a mean
_STOCHASTIC_SAMPLE_COUNT = 16


def make_not_splittable_error() -> BigbatchError:
    return BigbatchError(
        "the loss of a batch is not a mean of its micro-batch losses, weighted by examples or by labeled tokens, so "
        "the batch cannot be split. Return (sum, count) from the loss function. If examples interact, as in a "
        "contrastive or load-balancing loss, the batch must be processed whole."
    )


@torch.no_grad()
def infer_denominator(
    loss: CriterionLoss | FunctionLoss, model: nn.Module, batch: Batch
) -> CriterionLoss | FunctionLoss | None:
    """Return `loss` with the denominator that makes it invariant to splitting `batch`, or None if none does.

    `model` must be in evaluation mode and full precision. `batch` should be a random sample of the data.
    """
    batch = _make_token_counts_uneven(batch)
    with LossCallRecorder() as recorder, RoundingTracker() as tracker:
        full_losses = [float(loss(model, batch))]
    candidates = list(_generate_candidates(loss, batch, recorder.get_label_counter()))
    if not math.isfinite(full_losses[0]):
        return candidates[0]
    is_stochastic = full_losses[0] != float(loss(model, batch))  # as in a VAE or a diffusion model
    sample_count = _STOCHASTIC_SAMPLE_COUNT if is_stochastic else 1
    full_losses += [float(loss(model, batch)) for _ in range(sample_count - 1)]
    full_loss, split_index = statistics.fmean(full_losses), max(2, batches.count_examples(batch) // 3)
    micro_batches = [
        batches.select_examples(batch, slice(split_index)),
        batches.select_examples(batch, slice(split_index, None)),
    ]

    # Errors are clamped to `noise_floor`, so that noise cannot break a tie between candidates.
    noise_floor, scale = max(_ROUNDING_ERROR, tracker.eps), max(abs(full_loss), 0.1)
    if is_stochastic:
        noise_floor = max(noise_floor, 5 * statistics.stdev(full_losses) * math.sqrt(2 / sample_count) / scale)
    if any(not layer.track_running_stats for layer in find_batchnorm_layers(model)):
        noise_floor = max(noise_floor, _COUPLED_TOLERANCE)

    def compute_split_loss(candidate: CriterionLoss | FunctionLoss) -> float:
        first, second = (candidate.compute_terms(model, micro_batch) for micro_batch in micro_batches)
        return float(candidate.reduce_terms(first.total + second.total, first.count + second.count))

    def compute_error(candidate: CriterionLoss | FunctionLoss) -> float:
        try:
            split_loss = statistics.fmean(compute_split_loss(candidate) for _ in range(sample_count))
        except (IndexError, RuntimeError, ValueError) as exception:  # as when labels index the whole batch
            if isinstance(exception, torch.OutOfMemoryError):
                raise
            return math.inf
        error = abs(split_loss - full_loss) / scale
        return math.inf if math.isnan(error) else max(error, noise_floor)

    errors = [compute_error(candidate) for candidate in candidates]
    return candidates[errors.index(min(errors))] if min(errors) <= max(noise_floor, _TOLERANCE) else None


class RoundingTracker(TorchFunctionMode):
    """Records the machine epsilon of the narrowest dtype that is computed in, as under a model's own autocast."""

    eps = 0.0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.is_floating_point():
            self.eps = max(self.eps, torch.finfo(result.dtype).eps)
        return result


def _make_token_counts_uneven(batch: Batch) -> Batch:
    """Return a copy with at least 3 examples and, for Hugging Face-style `labels`, unequal token counts."""
    count = batches.count_examples(batch)
    batch = batches.select_examples(batch, torch.arange(max(3, count)) % count)
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if isinstance(labels, Tensor) and labels.ndim == 2 and labels.dtype == torch.long:
        labels[: max(1, count // 3), 2 + labels.shape[1] // 4 :] = IGNORE_INDEX  # indexing above made a copy
    return batch


def _generate_candidates(
    loss: CriterionLoss | FunctionLoss, batch: Batch, counter: LabelCounter
) -> Iterator[CriterionLoss | FunctionLoss]:
    """Yield token counts before example counts: they may tie on `batch` and differ on the rest of the data."""
    if isinstance(loss, CriterionLoss) and loss.is_classification:  # it states its own count
        yield loss
        return
    target = get_target(batch)
    if not loss.is_sum and isinstance(target, Tensor) and not target.is_floating_point():
        if counter.weight is not None and int(target.max()) >= len(counter.weight):  # weights of another target
            counter = LabelCounter()
        yield replace(loss, denominator=counter)
        if target.ndim == 2 and target.shape[1] > 1:
            yield replace(loss, denominator=replace(counter, skip_first=True))
    yield loss
    yield replace(loss, is_sum=True)
