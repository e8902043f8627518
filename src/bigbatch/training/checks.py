"""Validates a task, before an error in it becomes a NaN loss or a device-side assertion."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from bigbatch.core import batches
from bigbatch.core.batches import Batch
from bigbatch.core.batchnorm import find_batchnorm_layers
from bigbatch.core.errors import BigbatchError
from bigbatch.core.forward import get_target
from bigbatch.core.opaque_batch import OpaqueBatch


def check_labels(batch: Batch, description: str, *, class_count: int, ignore_index: int) -> None:
    labels = get_target(batch)
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        return
    labels = labels.long()
    is_invalid = ((labels < 0) | (labels >= class_count)) & (labels != ignore_index)
    if is_invalid.any():
        raise BigbatchError(
            f"example {int(is_invalid.nonzero()[0, 0])} of {description} has the label {int(labels[is_invalid][0])}, "
            f"but the model has {class_count} outputs, so labels must be from 0 to {class_count - 1}. Number the "
            "classes from 0, or give the model one output per class."
        )


def check_finite(batch: Batch, description: str, compute_loss: Callable[[Batch], Tensor]) -> None:
    """Reject NaN and infinity unless the loss stays finite, as it does for an attention mask."""
    for tensor in batches.get_tensors(batch):
        if not tensor.is_floating_point() or tensor.is_nested or tensor.sum().isfinite():
            continue
        if isinstance(batch, OpaqueBatch):
            if not compute_loss(batch).isfinite():
                raise BigbatchError(f"{description} holds NaN or infinity. Drop those examples or impute the values.")
            return
        indices = (~tensor.isfinite()).reshape(len(tensor), -1).any(1).nonzero().flatten()
        if (
            len(indices)
            and not compute_loss(batches.select_examples(batch, torch.cat([indices[:7], indices[:1]]))).isfinite()
        ):
            raise BigbatchError(
                f"{description} holds NaN or infinity in {len(indices):,} of {len(tensor):,} examples, first in "
                f"example {int(indices[0])}. Drop those examples or impute the values."
            )


def check_no_shared_state(first: nn.Module, second: nn.Module) -> None:
    def get_state_addresses(model: nn.Module) -> set[int]:
        weights = [weight for weight in model.parameters() if weight.requires_grad and not nn.parameter.is_lazy(weight)]
        return {weight.data_ptr() for weight in weights if weight.numel()} | set(map(id, find_batchnorm_layers(model)))

    if first is second or get_state_addresses(first) & get_state_addresses(second):
        raise BigbatchError(
            "the model factory returns the same parameters on every call, so runs would share their training state. "
            "Construct every layer inside the factory, or wrap shared layers in copy.deepcopy."
        )


@contextmanager
def add_shapes_to_errors(batch: Batch) -> Iterator[None]:
    """Annotate a RuntimeError with the dtypes and shapes of `batch`, keeping its traceback."""
    try:
        yield
    except RuntimeError as error:
        shapes = ", ".join(f"{tensor.dtype} {tuple(tensor.shape)}" for tensor in batches.get_tensors(batch))
        error.add_note(f"The model failed on its first batch: {shapes}. Check that it accepts these dtypes and shapes.")
        raise
