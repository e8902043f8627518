"""Read, copy and restore a model's tensors, using foreach kernels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn


def get_trainable_parameters(model: nn.Module) -> list[Tensor]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def get_running_statistics(model: nn.Module) -> list[Tensor]:
    """Return the buffers of BatchNorm and InstanceNorm layers."""
    layers = (module for module in model.modules() if isinstance(module, nn.modules.batchnorm._NormBase))
    return [buffer for layer in layers for buffer in layer.buffers(recurse=False)]


def get_gradients(parameters: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    """Map each parameter that has a gradient to its `.grad`. Sparse gradients are replaced by dense ones."""
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_dense()
    return {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}


def clone_gradients(parameters: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    """Like `get_gradients`, but return copies that the next backward pass cannot overwrite."""
    gradients = get_gradients(parameters)
    return dict(zip(gradients, clone_tensors(list(gradients.values())), strict=True))


def clone_tensors(tensors: Sequence[Tensor]) -> list[Tensor]:
    clones = [torch.empty_like(tensor) for tensor in tensors]
    assign_tensors(clones, tensors)
    return clones


@torch.no_grad()
def assign_tensors(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    if tensors:
        torch._foreach_copy_(list(tensors), list(values))
        torch.clear_autocast_cache()  # an enclosing autocast block would reuse its casts of the old values


@contextmanager
def preserve_tensors(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Restore `tensors` on exit from a copy, since subtracting a perturbation would leave rounding errors."""
    originals = clone_tensors(tensors)
    try:
        yield
    finally:
        assign_tensors(tensors, originals)
