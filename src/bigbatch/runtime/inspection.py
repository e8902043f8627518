"""Runs a model on a few examples to determine how its loss must be called and whether it can be split."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import nn

from bigbatch.core import batches
from bigbatch.core.batches import Batch
from bigbatch.core.denominator import infer_denominator
from bigbatch.core.errors import BigbatchError
from bigbatch.core.forward import find_class_dim, run_model
from bigbatch.core.loss import DEFAULT_CRITERION, CriterionLoss, FunctionLoss, Loss
from bigbatch.runtime.memory import is_out_of_memory, retry_on_out_of_memory


@dataclass(frozen=True)
class ModelInspection:
    """
    Attributes:
        loss: The loss with its calibrated denominator. It copies each batch if the model modifies its input.
        is_splittable: Whether the loss of a batch can be computed from the losses of its micro-batches.
        probe_size: The requested `probe_size`, or less if that did not fit in memory.
    """

    loss: CriterionLoss | FunctionLoss
    is_splittable: bool
    probe_size: int


@torch.no_grad()
def adapt_loss(model: nn.Module, loss: CriterionLoss | FunctionLoss, batch: Batch) -> CriterionLoss | FunctionLoss:
    """Return `loss` with the modes that it needs to run on `model`, in evaluation mode, and with its `class_dim`."""
    loss = _find_required_modes(model, loss, batch)
    if not isinstance(loss, CriterionLoss):
        return loss
    with loss.use_required_modes(model):
        class_dim = find_class_dim(model, loss.prepare_batch(batch))
    if class_dim is None and loss.criterion is DEFAULT_CRITERION:
        raise BigbatchError(
            "the model's output has as many positions as classes, so it may be (batch, classes, time) or (batch, time, "
            "classes). Pass criterion=nn.CrossEntropyLoss() for the first, or a loss function for the second."
        )
    return replace(loss, class_dim=class_dim or 1)


def _find_required_modes[T: Loss](model: nn.Module, loss: T, batch: Batch) -> T:
    errors = []
    for changes in {}, {"needs_autograd": True}, {"needs_train_mode": True}:
        candidate = replace(loss, **changes)  # type: ignore[arg-type]
        try:
            _run_forward(model, candidate, batches.map_tensors(torch.clone, batch))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            errors.append(error)
        else:
            return candidate
    raise errors[0]


def _run_forward(model: nn.Module, loss: Loss, batch: Batch) -> None:
    if isinstance(loss, CriterionLoss) and loss.is_classification:  # the labels have not been validated yet
        with loss.use_required_modes(model):
            run_model(model, loss.prepare_batch(batch))
    else:
        loss(model, batch)


@torch.no_grad()
def inspect_model(
    model: nn.Module,
    loss: CriterionLoss | FunctionLoss,
    batch: Batch,
    *,
    input_dtype: torch.dtype,
    load_probe: Callable[[int], Batch],
    probe_size: int,
    set_train_mode: Callable[[], nn.Module] | None = None,
) -> ModelInspection:
    """Inspect `model`, which must be in evaluation mode and in full precision.

    Args:
        batch: A small batch on the model's device.
        load_probe: Returns a batch of the given size on that device, to calibrate the denominator.
        set_train_mode: If given, training mode is inspected too, which updates the model's buffers.
    """
    needs_copies = _is_input_modified(model, loss, batch)
    if set_train_mode and not needs_copies:
        needs_copies = _is_input_modified(set_train_mode(), loss, batch)
        model.eval()
    if needs_copies:
        loss = replace(loss, input_copy_dtype=input_dtype)
    calibrated, probe_size = retry_on_out_of_memory(
        lambda size: infer_denominator(loss, model, load_probe(size)), probe_size
    )
    return ModelInspection(calibrated or loss, calibrated is not None, probe_size)


def _is_input_modified(model: nn.Module, loss: CriterionLoss | FunctionLoss, batch: Batch) -> bool:
    """A DataLoader's copies hide `x /= 255` in a forward pass. It would corrupt data that stays in memory."""
    clone = batches.map_tensors(torch.clone, batch)
    loss.compute_terms(model, clone)
    # A write through `.data` does not increment the version.
    return any(tensor._version for tensor in batches.get_tensors(clone)) or not batches.has_equal_tensors(clone, batch)
