"""Selects kernels that have correct first and second derivatives, and the same outputs with or without gradients."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations
from torch.nn.utils.weight_norm import WeightNorm

from bigbatch.runtime.precision import use_full_precision


@contextmanager
def enable_derivatives(device: torch.device, order: int) -> Iterator[None]:
    """Run eagerly in full precision with derivatives up to `order`, regardless of the caller's modes."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(order > 0))
        stack.enter_context(use_full_precision(device))
        if "torch._dynamo" in sys.modules:  # otherwise nothing is compiled, and the import takes seconds
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        # The no-grad fast path of torch's Transformer gives different outputs at padded positions.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        if order > 1:
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        yield


def get_derivative_overrides(layer: nn.Module) -> dict[str, Any]:
    """Instance attributes that fix a layer whose stock second derivative is missing or wrong."""
    overrides: dict[str, Any] = {}
    if isinstance(layer, nn.RNNBase):
        overrides["forward"] = partial(_call_without_cudnn, layer.forward)
    elif isinstance(layer, parametrizations._WeightNorm):
        overrides["forward"] = partial(_compute_weight_norm, layer.dim)
    overrides["_forward_pre_hooks"] = OrderedDict(
        (key, _WeightNormHook(hook.name, hook.dim) if type(hook) is WeightNorm else hook)
        for key, hook in layer._forward_pre_hooks.items()
    )
    return overrides


def _compute_weight_norm(dim: int, magnitude: Tensor, direction: Tensor) -> Tensor:
    """The double backward of torch's fused kernel silently treats the norm as a constant."""
    return direction * (magnitude / torch.norm_except_dim(direction, 2, dim))


class _WeightNormHook(WeightNorm):
    def compute_weight(self, module: nn.Module) -> Tensor:
        return _compute_weight_norm(self.dim, getattr(module, f"{self.name}_g"), getattr(module, f"{self.name}_v"))


def _call_without_cudnn(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """cuDNN's recurrent layers have no second derivative, and no first derivative in evaluation mode."""
    was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        return forward(*args, **kwargs)
    finally:
        torch.backends.cudnn.enabled = was_enabled
