"""Losses that return a sum and a count instead of a mean.

The mean over a batch is sum(totals) / sum(counts) for any split into micro-batches or ranks. Averaging the
micro-batch means instead is wrong with unequal sizes, class weights or ignored tokens.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bigbatch.core import batches
from bigbatch.core.batches import Batch
from bigbatch.core.errors import BigbatchError
from bigbatch.core.forward import align_class_dim, get_target, run_model, takes_labels, unwrap_model
from bigbatch.core.opaque_batch import OpaqueBatch, copy_containers, map_nested_tensors

type Count = Tensor | float
type Denominator = Callable[[Batch], Count]

IGNORE_INDEX = -100
DEFAULT_CRITERION = nn.CrossEntropyLoss()
_ELEMENTWISE_CRITERIA = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.BCELoss, nn.BCEWithLogitsLoss)


class MeanTerms(NamedTuple):
    total: Tensor
    count: Count  # type: ignore[assignment]


@dataclass(frozen=True, eq=False)
class LabelCounter:
    """The denominator of torch's classification losses: the class-weighted count of labels that are not ignored."""

    weight: Tensor | None = None
    ignore_index: int = IGNORE_INDEX
    skip_first: bool = False
    """A causal language model predicts every label but the first."""

    def __call__(self, batch: Batch) -> Count:
        labels = get_target(batch).long()
        return self.count_labels(labels[:, 1:] if self.skip_first else labels)

    def count_labels(self, labels: Tensor) -> Tensor:
        mask = labels != self.ignore_index
        return mask.sum() if self.weight is None else (self.weight[labels * mask] * mask).sum()


class LossCall(NamedTuple):
    scores: Tensor
    labels: Tensor
    counter: LabelCounter


class LossCallRecorder(TorchFunctionMode):
    """Records the calls that user code makes to `cross_entropy` and `nll_loss`."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[LossCall] = []

    def get_label_counter(self) -> LabelCounter:
        return self.calls[-1].counter if self.calls else LabelCounter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (nn.functional.cross_entropy, nn.functional.nll_loss):  # both forward their options as keywords
            counter = LabelCounter(kwargs.get("weight"), kwargs.get("ignore_index", IGNORE_INDEX))
            self.calls.append(LossCall(args[0], args[1], counter))
        return func(*args, **kwargs or {})


@dataclass(frozen=True, kw_only=True)
class Loss(ABC):
    denominator: Denominator = batches.count_examples
    """Computes the count for a loss that returns only a mean."""
    is_sum: bool = False
    """Whether the reduction is a sum instead of a mean."""
    input_copy_dtype: torch.dtype | None = None
    """If set, inputs are copied as this dtype: for models that modify them in place or have half-precision weights."""
    class_dim: int = 1
    """The dimension of the model's output that holds the classes, if their number equals the sequence length."""
    needs_autograd: bool = False
    """Whether the model or the loss differentiates in its forward pass, and so fails under `no_grad`."""
    needs_train_mode: bool = False
    """Whether the loss fails in evaluation mode, as that of a detection model does."""

    def prepare_batch(self, batch: Batch) -> Any:
        """Return the batch to pass to user code, which may modify it."""
        if (dtype := self.input_copy_dtype) is not None:
            target = get_target(batch)

            def copy_tensor(tensor: Tensor) -> Tensor:
                should_cast = tensor.is_floating_point() and tensor is not target
                return tensor.to(dtype if should_cast else tensor.dtype, copy=True)

            map_tensors = map_nested_tensors if isinstance(batch, OpaqueBatch) else batches.map_tensors
            return map_tensors(copy_tensor, batches.get_collated(batch))
        if isinstance(batch, OpaqueBatch):
            return copy_containers(batch.collated)
        if self.needs_autograd:  # requires_grad_() must not affect the stored data
            return batches.map_tensors(lambda tensor: tensor if tensor.requires_grad else tensor.detach(), batch)
        return copy.copy(batch) if isinstance(batch, Mapping) else batch  # for batch.pop("labels")

    @contextmanager
    def use_required_modes(self, model: nn.Module) -> Iterator[None]:
        """Apply `needs_autograd` and `needs_train_mode`. Leaf modules, such as dropout, keep their mode."""
        parents = [m for m in model.modules() if m._modules and not m.training] if self.needs_train_mode else []
        try:
            for module in parents:
                module.training = True
            with torch.set_grad_enabled(self.needs_autograd or torch.is_grad_enabled()):
                yield
        finally:
            for module in parents:
                module.training = False

    def compute_terms(self, model: nn.Module, batch: Batch) -> MeanTerms:
        if not (self.needs_autograd or self.needs_train_mode):
            return self._compute_terms(model, batch)
        with self.use_required_modes(model):
            terms = self._compute_terms(model, batch)
        return terms if torch.is_grad_enabled() else terms._replace(total=terms.total.detach())

    @abstractmethod
    def _compute_terms(self, model: nn.Module, batch: Batch) -> MeanTerms: ...

    def reduce_terms(self, total: Tensor, count: Count) -> Tensor:
        """Compute the loss from a `total` and a `count` that were summed over micro-batches."""
        if self.is_sum:
            return total
        return total / (count.where(count > 0, 1) if isinstance(count, Tensor) else count or 1)

    def __call__(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.reduce_terms(*self.compute_terms(model, batch))

    def to(self, device: torch.device, dtype: torch.dtype) -> Self:
        """Return a copy with its tensors, such as class weights, on `device` and in `dtype`."""
        return self


@dataclass(frozen=True)
class CriterionLoss(Loss):
    """`criterion(output, target)`. Except for torch's classification losses, `denominator` gives the count."""

    criterion: Callable[[Any, Any], Tensor]

    @property
    def is_classification(self) -> bool:
        return type(self.criterion) in (nn.CrossEntropyLoss, nn.NLLLoss)

    def _compute_terms(self, model: nn.Module, batch: Batch) -> MeanTerms:
        return self.compute_output_terms(*run_model(model, self.prepare_batch(batch)), batch)

    def compute_output_terms(self, output: Any, target: Any, batch: Batch) -> MeanTerms:
        if self.is_classification:
            return _compute_classification_terms(self.criterion, output, target, self.class_dim)
        if isinstance(self.criterion, _ELEMENTWISE_CRITERIA):
            target = _reshape_target(output, target)
        if isinstance(self.criterion, nn.BCELoss):  # BCELoss raises on NaN; divergence must give a NaN loss
            return _as_terms(self.criterion(output.nan_to_num(), target) + 0 * output.detach().sum(), self, batch)
        return _as_terms(self.criterion(output, target), self, batch)

    def to(self, device: torch.device, dtype: torch.dtype) -> Self:
        if not isinstance(self.criterion, nn.Module) or self.criterion is DEFAULT_CRITERION:
            return self
        return replace(self, criterion=copy.deepcopy(self.criterion).to(device, dtype))


@dataclass(frozen=True)
class FunctionLoss(Loss):
    """`function(model, batch)`, which returns `(sum, count)` or a mean over `denominator`."""

    function: Callable[[nn.Module, Batch], Any]

    def _compute_terms(self, model: nn.Module, batch: Batch) -> MeanTerms:
        result = self.function(model, self.prepare_batch(batch))
        is_output_tuple = self.function is _own_loss and isinstance(result, tuple)  # (loss, logits, ...)
        return _as_terms(result[0] if is_output_tuple else result, self, batch)


def as_loss(criterion: Any, loss: Any, model: nn.Module, batch: Batch) -> CriterionLoss | FunctionLoss:
    """Wrap `criterion` or `loss`. The default is the model's own loss if it takes `labels`, else cross-entropy."""
    if criterion is not None and loss is not None:
        raise BigbatchError("pass criterion or loss, not both.")
    if isinstance(loss, CriterionLoss | FunctionLoss):
        return loss
    if isinstance(loss, nn.modules.loss._Loss) or getattr(loss, "__module__", "") == "torch.nn.functional":
        criterion, loss = loss, None
    if loss is not None:
        return FunctionLoss(_require_callable(loss, "loss"))
    batch = batches.get_collated(batch)
    if criterion is None and isinstance(batch, Mapping) and "labels" in batch:
        if takes_labels(unwrap_model(model)):
            return FunctionLoss(_own_loss)
        _reject_unshifted_labels(batch)
    if criterion is None:
        criterion = DEFAULT_CRITERION
    elif criterion is nn.functional.cross_entropy:
        criterion = nn.CrossEntropyLoss()
    reduction = getattr(_require_callable(criterion, "criterion"), "reduction", "mean")
    if reduction == "none":
        raise BigbatchError("the loss must be a scalar, but the criterion has reduction='none'. Use 'mean' or 'sum'.")
    return CriterionLoss(criterion, is_sum=reduction == "sum")


def _reject_unshifted_labels(batch: Mapping[str, Any]) -> None:
    tokens, labels = batch.get("input_ids"), batch["labels"]
    is_comparable = isinstance(tokens, Tensor) and isinstance(labels, Tensor) and tokens.shape == labels.shape
    if is_comparable and ((labels == tokens) | (labels == IGNORE_INDEX)).all() and (labels != IGNORE_INDEX).any():
        raise BigbatchError(
            "labels equal input_ids and the model's forward has no labels parameter, so cross-entropy would train it "
            "to copy its input. Shift the labels, or pass criterion or loss."
        )


def _require_callable(value: Any, name: str) -> Any:
    if hasattr(value, "shape") and not callable(value):
        raise BigbatchError(f"{name} must be a function; got an array. Pass inputs and targets together, as (x, y).")
    if isinstance(value, type) or not callable(value):
        raise BigbatchError(f"{name} must be a function or an instance such as nn.MSELoss(); got {value!r}.")
    return value


def _own_loss(model: nn.Module, batch: Batch) -> Any:  # this name is hashed into run directory names
    return model(**batch)


def _compute_classification_terms(criterion: Any, output: Tensor, target: Tensor, class_dim: int) -> MeanTerms:
    if not isinstance(output, Tensor):
        raise BigbatchError(f"the model returns a {type(output).__name__}, not class scores. Pass loss=fn instead.")
    output = align_class_dim(output, target, class_dim)
    if output.ndim > 2 and not target.is_floating_point():  # (N, classes) selects torch's fast kernel
        output, target = output.movedim(1, -1).flatten(0, -2), target.flatten()
    options = {"weight": criterion.weight, "ignore_index": criterion.ignore_index, "reduction": "sum"}
    if target.is_floating_point():
        count: Count = target.numel() // target.shape[1]
        options["ignore_index"] = IGNORE_INDEX  # torch rejects other values with probability targets
    else:
        target = target.long()
        count = LabelCounter(criterion.weight, criterion.ignore_index).count_labels(target)
    if isinstance(criterion, nn.CrossEntropyLoss):
        return MeanTerms(
            nn.functional.cross_entropy(output, target, label_smoothing=criterion.label_smoothing, **options), count
        )
    if target.is_floating_point():
        weights = target if criterion.weight is None else (target.movedim(1, -1) * criterion.weight).movedim(-1, 1)
        return MeanTerms(-(weights * output).sum(), count)
    return MeanTerms(nn.functional.nll_loss(output, target, **options), count)


def _reshape_target(output: Tensor, target: Tensor) -> Tensor:
    """Match the output's shape. Otherwise torch silently broadcasts (n, 1) against (n,) to (n, n)."""
    if output.squeeze().shape != target.squeeze().shape:
        raise BigbatchError(
            f"the model's output has shape {tuple(output.shape)}, but the targets have shape {tuple(target.shape)}. "
            "Give the model one output for each target value."
        )
    return target.reshape(output.shape).to(output.dtype)


def _as_terms(result: Any, loss: CriterionLoss | FunctionLoss, batch: Batch) -> MeanTerms:
    count = None
    if isinstance(result, Mapping) and "loss" in result:
        result = result["loss"]
    elif isinstance(result, tuple | list) and len(result) == 2:
        result, count = result
    if not isinstance(result, Tensor) or result.numel() != 1:
        actual = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
        raise BigbatchError(f"the loss must be a scalar tensor, or (sum, count); got {actual}. Take its mean.")
    result = result.reshape(()).to(torch.promote_types(result.dtype, torch.float32))
    if isinstance(count, Tensor) and count.numel() != 1:
        raise BigbatchError(f"the loss returned (sum, count) with a count of shape {tuple(count.shape)}, not a scalar.")
    if count is not None:
        return MeanTerms(result, count.detach() if isinstance(count, Tensor) else count)
    count = loss.denominator(batch)
    if loss.is_sum:
        return MeanTerms(result, count)
    # The mean is NaN for a micro-batch in which every token is ignored.
    return MeanTerms((result.where(count > 0, 0) if isinstance(count, Tensor) else result) * count, count)
