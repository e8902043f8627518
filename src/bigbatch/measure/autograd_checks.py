"""Detects graphs for which autograd would return a wrong derivative or raise an obscure error."""

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bigbatch.core.errors import BigbatchError

DETACHED_CHECKPOINT_WARNING = "None of the inputs have requires_grad=True"
_REENTRANT_MESSAGE = (
    "the model uses reentrant activation checkpointing, which does not support torch.autograd.grad. "
    "Pass use_reentrant=False to torch.utils.checkpoint."
)


def check_graph(
    compute_loss: Callable[[], Tensor], parameters: Sequence[Tensor], original_parameters: Sequence[Tensor], order: int
) -> None:
    """Raise unless derivatives of the loss up to `order`, with respect to `parameters`, will be complete."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", DETACHED_CHECKPOINT_WARNING)
        try:
            total = compute_loss()
        except UserWarning as warning:
            if DETACHED_CHECKPOINT_WARNING not in str(warning):
                raise
            raise BigbatchError(_REENTRANT_MESSAGE) from None
    nodes = _collect_nodes(total)
    leaf_ids = {id(node.variable) for node in nodes if hasattr(node, "variable")}
    if any(node.name() == "CheckpointFunctionBackward" for node in nodes):
        raise BigbatchError(_REENTRANT_MESSAGE)
    if leaf_ids & set(map(id, original_parameters)):
        raise BigbatchError(
            "the loss uses a parameter through an external reference, which a measurement cannot replace. "
            "Access parameters through the model on every call, as in model.parameters()."
        )
    if not leaf_ids & set(map(id, parameters)):
        raise BigbatchError(
            "the loss does not depend on any trainable parameter. Compute it from the model that is passed to it, "
            "without detach(), item() or no_grad()."
        )
    custom_nodes: list[Any] = [node for node in nodes if isinstance(node, torch.autograd.function.BackwardCFunction)]
    if order > 1 and custom_nodes:
        for node in custom_nodes:
            node.register_hook(partial(_check_backward, node.name().removesuffix("Backward")))
        grad_output = torch.ones_like(total).requires_grad_()
        torch.autograd.grad(total, parameters, grad_output, create_graph=True, allow_unused=True)


def _check_backward(name: str, gradients: Sequence[Tensor | None], _: object) -> None:
    """Autograd silently treats a gradient that was computed outside the graph as a constant."""
    for grad in gradients:
        if grad is not None and grad.any() and (not grad.grad_fn or grad.grad_fn.name().endswith("::Error")):
            raise _create_second_derivative_error(name)


def _collect_nodes(output: Tensor) -> set[Any]:
    visited, stack = set(), [output.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in visited:
            visited.add(node)
            stack += [parent for parent, _ in node.next_functions]
    return visited


@contextmanager
def translate_torch_errors() -> Iterator[None]:
    """Convert torch errors that user input causes into a BigbatchError with a remedy."""
    try:
        yield
    except RuntimeError as error:
        if match := re.search(r"derivative for '?([\w:.]+)'? is not implemented", str(error)):
            raise _create_second_derivative_error(match[1]) from None
        raise
    except IndexError as error:
        if match := re.fullmatch(r"Target (-?\d+) is out of bounds\.", str(error)):
            remedy = "Number the classes from 0, and give the model one output per class."
            raise BigbatchError(f"the label {match[1]} is out of range for the model's outputs. {remedy}") from None
        raise


def _create_second_derivative_error(operator: str) -> BigbatchError:
    return BigbatchError(
        f"the operator {operator} has no second derivative, so the Hessian cannot be measured. Replace it, or use "
        "the measurements that need only gradients: sharpness, adaptive_sharpness, noise_scale, path and surface."
    )
