"""The loss and the accuracy of a batch, from one forward pass."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

from torch import Tensor, nn

from bigbatch.core.batches import Batch
from bigbatch.core.forward import align_class_dim, get_target, run_model
from bigbatch.core.loss import CriterionLoss, Loss, LossCallRecorder, MeanTerms
from bigbatch.core.opaque_batch import map_nested_tensors


class BatchScore(NamedTuple):
    loss: MeanTerms
    accuracy: MeanTerms | None
    """Correct and total prediction counts, or None if the task is not classification."""
    output: Any
    target: Any


def score_batch(loss: Loss, model: nn.Module, batch: Batch) -> BatchScore:
    with loss.use_required_modes(model):
        score = (
            _score_outputs(loss, model, batch) if isinstance(loss, CriterionLoss) else _score_call(loss, model, batch)
        )
    return map_nested_tensors(Tensor.detach, score) if loss.needs_autograd else score


def _score_outputs(loss: CriterionLoss, model: nn.Module, batch: Batch) -> BatchScore:
    output, target = run_model(model, loss.prepare_batch(batch))
    recorder = LossCallRecorder()
    with nullcontext() if loss.is_classification else recorder:
        terms = loss.compute_output_terms(output, target, batch)
    ignore_index = getattr(loss.criterion, "ignore_index", recorder.get_label_counter().ignore_index)
    accuracy = _compute_accuracy(loss.criterion, output, target, ignore_index, loss.class_dim)
    if accuracy is not None and target.ndim > 1 and len(recorder.calls) == 1:  # it may shift or mask the positions
        accuracy = _compute_accuracy(None, *recorder.calls[0][:2], ignore_index, 1) or accuracy
    return BatchScore(terms, accuracy, output, target)


def _score_call(loss: Loss, model: nn.Module, batch: Batch) -> BatchScore:
    """A loss function calls the model itself, so a forward hook captures the output."""
    outputs: list[Any] = []
    target, recorder = get_target(batch), LossCallRecorder()
    # No accuracy for sequences: only the loss knows whether their labels are shifted.
    has_accuracy = isinstance(target, Tensor) and target.ndim == 1 and not target.is_floating_point()
    with (
        model.register_forward_hook(lambda _module, _inputs, output: outputs.append(output)),
        recorder if has_accuracy else nullcontext(),
    ):
        terms = loss.compute_terms(model, batch)
    output = outputs[0] if len(outputs) == 1 else None
    output = output.get("logits") if isinstance(output, Mapping) else output
    ignore_index = recorder.get_label_counter().ignore_index
    return BatchScore(
        terms, _compute_accuracy(None, output, target, ignore_index, 1) if has_accuracy else None, output, target
    )


def _compute_accuracy(criterion: Any, output: Any, target: Any, ignore_index: int, class_dim: int) -> MeanTerms | None:
    if not isinstance(output, Tensor) or not isinstance(target, Tensor):
        return None
    if isinstance(criterion, nn.BCEWithLogitsLoss | nn.BCELoss):
        threshold = 0.5 if isinstance(criterion, nn.BCELoss) else 0.0
        return MeanTerms(((output.flatten() > threshold) == (target.flatten() > 0.5)).sum(), target.numel())
    if isinstance(criterion, nn.CrossEntropyLoss | nn.NLLLoss) and target.shape == output.shape:
        target = target.argmax(1)
    is_label_shape = output.ndim > 1 and target.shape in (output.shape[:-1], output.shape[:1] + output.shape[2:])
    if (
        target.is_floating_point()
        or not is_label_shape
        or (output := align_class_dim(output, target, class_dim)).shape[1] < 2
    ):
        return None
    mask = target.long() != ignore_index
    return MeanTerms(((output.argmax(1) == target) & mask).sum(), mask.sum())
