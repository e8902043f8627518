"""Run a model on a batch, for losses and metrics that compare an output with a target."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from bigbatch.core.batches import Batch, get_collated, map_tensors
from bigbatch.core.errors import BigbatchError

TARGET_KEYS = ("labels", "label", "targets", "target", "y")


def unwrap_model(model: nn.Module) -> nn.Module:
    """Strip `torch.compile` and data-parallel wrappers from `model`."""
    while True:
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            return model


def get_target(batch: Batch) -> Any:
    """Return the last element of a tuple, or a mapping's value for the first of `TARGET_KEYS`, or None."""
    batch = get_collated(batch)
    if isinstance(batch, Mapping):
        return next((batch[key] for key in TARGET_KEYS if key in batch), None)
    return batch[-1] if isinstance(batch, list | tuple) and len(batch) > 1 else None


def run_model(model: nn.Module, batch: Batch) -> tuple[Any, Any]:
    """Return the model's output and the batch's target. Half-precision outputs are cast to float32."""
    target = get_target(batch)
    if target is None:
        raise BigbatchError(
            f"a criterion needs batches of (input, target), or mappings with one of the keys {', '.join(TARGET_KEYS)}. "
            "For other batches pass loss=fn, where fn(model, batch) returns the loss."
        )
    inputs = [{k: v for k, v in batch.items() if v is not target}] if isinstance(batch, Mapping) else batch[:-1]
    output = _call_model(model, inputs[0]) if len(inputs) == 1 else model(*inputs)
    output = output["logits"] if isinstance(output, Mapping) and "logits" in output else output
    if isinstance(output, Tensor) and output.dtype in (torch.bfloat16, torch.float16):
        output = output.float()
    return output, target


def _call_model(model: nn.Module, inputs: Any) -> Any:
    if not isinstance(inputs, Mapping):
        return model(inputs)
    names = get_forward_parameter_names(model)
    if len(names) > 1 or names & inputs.keys() or takes_any_keyword(model):
        return model(**inputs)
    takes_single_tensor = isinstance(model, nn.Sequential | nn.Linear) and len(inputs) == 1
    return model(*inputs.values()) if takes_single_tensor else model(inputs)


def get_forward_parameter_names(model: nn.Module) -> frozenset[str]:
    return _inspect_signature(type(model).forward)[0]


def takes_any_keyword(model: nn.Module) -> bool:
    return _inspect_signature(type(model).forward)[1]


def takes_labels(model: nn.Module) -> bool:
    """Whether `model` has a `labels` parameter, or is a wrapper that passes its keywords to a module that has."""
    modules = model.modules() if takes_any_keyword(model) else [model]
    return any("labels" in get_forward_parameter_names(module) for module in modules)


@cache
def _inspect_signature(method: Callable[..., Any]) -> tuple[frozenset[str], bool]:
    parameters = inspect.signature(method).parameters
    return frozenset(parameters) - {"self"}, any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def find_class_dim(model: nn.Module, batch: Batch) -> int | None:
    """Return the output dimension that holds the classes, 1 or -1, or None if it cannot be determined."""
    output, target = run_model(model, batch)
    if not (isinstance(output, Tensor) and isinstance(target, Tensor)) or output.ndim < 3 or target.is_floating_point():
        return 1
    if len(dims := _list_class_dims(output, target)) < 2:
        return next(iter(dims), 1)

    # There are as many positions as classes. With a shorter input, only the number of classes stays the same.
    def shorten_tensor(dim: int, tensor: Tensor) -> Tensor:
        is_match = tensor.ndim > 1 and tensor.shape[dim] == output.shape[1]
        return tensor.narrow(dim, 0, max(1, output.shape[1] // 2)) if is_match else tensor

    for input_dim in 1, -1:
        with suppress(Exception):  # the model requires the original length
            shape = run_model(model, map_tensors(partial(shorten_tensor, input_dim), batch))[0].shape
            if len(dims := [dim for dim in (1, -1) if shape[dim] == output.shape[dim]]) == 1:
                return dims[0]
    return None


def _list_class_dims(output: Tensor, target: Tensor) -> list[int]:
    shapes = {1: output.shape[:1] + output.shape[2:], -1: output.shape[:-1]}
    return [dim for dim, shape in shapes.items() if shape == target.shape and output.ndim > 1]


def align_class_dim(output: Tensor, target: Tensor, class_dim: int = 1) -> Tensor:
    """Return class scores as (batch, classes, ...), the layout of torch's losses. Accepts (batch, time, classes).

    `class_dim`, from `find_class_dim`, applies if both layouts fit.
    """
    if target.is_floating_point() and target.shape == output.shape:
        return output
    if not target.is_floating_point() and (dims := _list_class_dims(output, target)):
        return output.movedim(class_dim if class_dim in dims else dims[0], 1)
    raise BigbatchError(
        f"the model's output, of shape {tuple(output.shape)}, does not fit {str(target.dtype).removeprefix('torch.')} "
        f"labels of shape {tuple(target.shape)}. Classification needs one score per class and one integer label "
        "per example, such as y.long().flatten(); for regression pass a criterion such as nn.MSELoss()."
    )
