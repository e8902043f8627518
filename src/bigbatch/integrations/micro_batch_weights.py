"""Weight a third-party trainer's micro-batches, so that their accumulated gradient is that of the whole batch."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from bigbatch.core.batches import Batch
from bigbatch.core.errors import BigbatchError

type Denominator = Callable[[Batch], Any]

_MEAN_REDUCTION, _SUM_REDUCTION = 1, 2  # at::Reduction


class MicroBatchWeights:
    """Keeps `parameter.grad` at the running mean of an update's micro-batch gradients, weighted by their denominators.

    Trainers average the micro-batch means, which is wrong if the micro-batches differ in examples or labeled tokens.

    Args:
        averages_sums: Whether a summed loss keeps the scale of one micro-batch, instead of growing with the batch.

    Attributes:
        loss: The loss of the update's micro-batches so far.
    """

    def __init__(self, denominator: Denominator | None = None, *, averages_sums: bool = False) -> None:
        self._denominator, self._averages_sums = denominator, averages_sums
        self._reference: tuple[list[float], int] | None = None
        self.start_update()

    def start_update(self) -> None:
        self._total_weight = 0.0
        self.loss: Tensor | float = 0.0

    def add_loss(
        self, loss: Tensor, batch: Batch, example_count: int, parameters: Iterable[Tensor], divisor: int = 1
    ) -> None:
        """Call before the backward pass of `loss / divisor`."""
        weight, is_sum = self.compute_weight(loss, batch, example_count)
        previous_weight, self._total_weight = self._total_weight, self._total_weight + weight
        factor = weight / self._total_weight if weight else 0.0
        previous_factor = 1 - factor
        if is_sum:
            factor, previous_factor = (factor / weight, previous_factor) if self._averages_sums else (1.0, 1.0)
        if previous_weight and (gradients := [p.grad for p in parameters if p.grad is not None]):
            torch._foreach_mul_(gradients, previous_factor)
        loss.register_hook(lambda gradient: gradient * (factor * divisor))
        if factor:  # the mean over no labels is NaN
            self.loss = self.loss * previous_factor + loss.detach().mean() * factor

    def compute_weight(self, loss: Tensor, batch: Batch, example_count: int) -> tuple[float, bool]:
        """Return the relative weight of the micro-batch, and whether `loss` is a sum."""
        if self._denominator:
            return float(self._denominator(batch)), False
        denominators, has_sum = _read_reductions(loss.grad_fn if loss.numel() == 1 else None, set())
        if denominators and not any(denominators):
            return 0.0, False
        if self._reference is None or not all(self._reference[0]):
            self._reference = denominators, example_count
        references, reference_count = self._reference
        size_ratio = example_count / reference_count
        if not denominators or len(denominators) != len(references) or not all(references):
            return size_ratio, has_sum and not denominators
        # A denominator that ignores a change in the number of examples is a constant, as in a penalty on parameters.
        pairs = zip(denominators, references, strict=True)
        ratios = [value / reference for value, reference in pairs if value != reference or size_ratio == 1]
        if not ratios:  # a mean over a constant shape, such as a stack of losses, does not show the denominator
            return size_ratio if isinstance(denominators[0], int) else 1.0, False
        if not math.isclose(min(ratios), max(ratios), rel_tol=1e-4):
            raise BigbatchError(
                f"the terms of the loss have denominators {references} in one micro-batch and {denominators} in "
                "another, so no weighting of micro-batches gives the gradient of the whole batch. Pass "
                "denominator=fn(batch) to choose the weight of a micro-batch, such as its number of labeled tokens."
            )
        return ratios[0], False


def _read_reductions(node: Any, visited: set[Any]) -> tuple[list[float], bool]:
    """Return the denominator of each mean in the scalar computed by autograd's `node`, and whether it has a sum.

    Autograd has saved the exact values, with class weights and `ignore_index` applied. Shapes are returned as `int`.
    """
    if node is None or node in visited:
        return [], False
    visited.add(node)
    inputs = [(child, child._input_metadata[index].shape) for child, index in node.next_functions if child is not None]
    reduction = getattr(node, "_saved_reduction", None)
    if reduction == _SUM_REDUCTION or node.name().startswith("SumBackward"):
        return [], True
    if reduction == _MEAN_REDUCTION and hasattr(node, "_saved_total_weight"):
        return [float(node._saved_total_weight)], False
    if reduction == _MEAN_REDUCTION or node.name().startswith("MeanBackward"):
        shape = inputs[0][1]
        return [shape[1] if node.name().startswith("CtcLoss") else math.prod(shape)], False
    terms = [_read_reductions(child, visited) for child, shape in inputs if not shape]
    denominators, has_sum = [value for values, _ in terms for value in values], any(is_sum for _, is_sum in terms)
    if has_sum and not denominators and node.name().startswith("DivBackward") and len(inputs) == 1:
        return [float(node._saved_other)], False
    return denominators, has_sum
