"""Faster `forward` methods for stock layers: channels-last convolutions, and fused double backward passes.

Autograd's second derivative of BatchNorm takes about 40 passes over the activations. This one takes 7.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bigbatch.core.batchnorm import BatchNorm
from bigbatch.measure.bilinear import ConvolutionMap, FusedBilinear, LinearMap

type _Gradients = tuple[Tensor | None, ...]

_STOCK_BATCHNORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_MAX_CHANNELS_LAST_WEIGHT_RATIO = 8  # of elements, to the input
_MIN_FUSED_MULTIPLICATIONS = 1 << 22  # in a smaller linear layer, Python's overhead exceeds the saving


@dataclass
class Kernels:
    """Flags that the methods from `get_overrides` read on every call."""

    use_channels_last: bool = False
    use_fused_layers: bool = False
    is_fusion_verified: bool = False

    def get_overrides(self, layer: nn.Module) -> dict[str, Callable[..., Tensor]]:
        """Instance attributes that override the methods of `layer`. Empty for a customized layer."""
        if "forward" in vars(layer):
            return {}
        if type(layer) is nn.Conv2d:
            return {"forward": partial(self._forward_convolution, layer)}
        if type(layer) is nn.Linear:
            return {"forward": partial(self._forward_linear, layer)}
        if isinstance(layer, BatchNorm) and type(layer) in _STOCK_BATCHNORMS:
            return {"forward": partial(self._forward_batchnorm, layer)}
        return {}

    def _forward_convolution(self, layer: nn.Conv2d, input: Tensor) -> Tensor:
        if self.use_channels_last and input.ndim == 4:
            # Channels-last speeds up passes over activations, but reorders the weight and its gradient in every call.
            is_weight_large = layer.weight.numel() > _MAX_CHANNELS_LAST_WEIGHT_RATIO * input.numel()
            input = input.to(memory_format=torch.contiguous_format if is_weight_large else torch.channels_last)
        has_plain_padding = layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
        if self._can_fuse(layer, input) and input.ndim == 4 and has_plain_padding:
            return FusedBilinear.apply(input, layer.weight, layer.bias, ConvolutionMap(layer))
        return nn.Conv2d.forward(layer, input)

    def _forward_linear(self, layer: nn.Linear, input: Tensor) -> Tensor:
        if self._can_fuse(layer, input) and input.numel() * layer.out_features >= _MIN_FUSED_MULTIPLICATIONS:
            return FusedBilinear.apply(input, layer.weight, layer.bias, LinearMap())
        return nn.Linear.forward(layer, input)

    def _can_fuse(self, layer: nn.Conv2d | nn.Linear, input: Tensor) -> bool:
        """The chain rule needs the gradient's value for a weight that is computed, as in weight normalization."""
        return (
            self.use_fused_layers
            and type(layer.weight) is nn.Parameter
            and layer.weight.requires_grad
            and isinstance(layer.bias, nn.Parameter | None)
            and input.layout == torch.strided
            and input.numel() > 0
            and not torch.is_autocast_enabled(input.device.type)
        )

    def _forward_batchnorm(self, layer: BatchNorm, input: Tensor) -> Tensor:
        # BatchNorm.forward also serves SyncBatchNorm: a group never spans ranks, so no synchronization is needed.
        if not self.use_fused_layers or layer.weight is None or layer.bias is None or not input.numel():
            return BatchNorm.forward(layer, input)
        running = None if layer.training or layer.running_mean is None else (layer.running_mean, layer.running_var)
        return _FusedBatchNorm.apply(input, layer.weight, layer.bias, running, layer.eps)


class _FusedBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, running: Any, eps: float) -> Tensor:
        """`running` is `(running_mean, running_var)`, or None to use batch statistics."""
        running_mean, running_var = running or (None, None)
        y, mean, invstd = torch.native_batch_norm(x, weight, bias, running_mean, running_var, not running, 0.0, eps)
        if running:
            mean, invstd = running[0], (running[1] + eps).rsqrt()
        ctx.save_for_backward(x, weight)
        ctx.statistics = (mean, invstd, not running)
        return y

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> _Gradients:
        return *_FusedBatchNormBackward.apply(*grad_outputs, *ctx.saved_tensors, *ctx.statistics), None, None


class _FusedBatchNormBackward(torch.autograd.Function):
    """Maps the output gradient g to the gradients of x, the weight w and the bias: w P(g), Σgz and Σg.

    Here z = (x - mean) invstd and P(u) = invstd (u - mean(u) - z mean(u z)). Sums and means are per channel.
    """

    @staticmethod
    def forward(
        ctx: Any, g: Tensor, x: Tensor, weight: Tensor, mean: Tensor, invstd: Tensor, training: bool
    ) -> _Gradients:
        grad_x, sum_gz, sum_g = _run_native_backward(g, x, weight, mean, invstd, needs_grad_x=training)
        ctx.save_for_backward(g, x, weight)
        ctx.statistics = (mean, invstd, training, sum_gz.clone(), sum_g.clone())
        return grad_x if training else g * _view_as_channels(weight * invstd, x), sum_gz, sum_g

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> _Gradients:
        """`v`, `v_weight` and `v_bias` are the cotangents of the three outputs of `forward`."""
        if torch.is_grad_enabled():
            raise RuntimeError("fused BatchNorm has no third derivative")
        (g, x, weight), (v, v_weight, v_bias) = ctx.saved_tensors, grad_outputs
        mean, invstd, training, sum_gz, sum_g = ctx.statistics
        _, sum_vg, _ = _run_native_backward(v, g, weight, torch.zeros_like(mean), torch.ones_like(invstd))
        inverse_count, gain = x.shape[1] / x.numel(), weight * invstd

        def combine_terms(z_factor: Tensor, constant: Tensor, *terms: tuple[Tensor, Tensor]) -> Tensor:
            """z_factor z + constant + Σ factor tensor, with per-channel factors."""
            result = x * _view_as_channels(z_factor * invstd, x)
            result.add_(_view_as_channels(constant - z_factor * invstd * mean, x))
            for factor, tensor in terms:
                result.addcmul_(tensor, _view_as_channels(factor, x))
            return result

        if not training:  # running statistics do not depend on x
            grad_g, grad_x = combine_terms(v_weight, v_bias, (gain, v)), g * _view_as_channels(invstd * v_weight, x)
            return grad_g, grad_x, invstd * sum_vg, None, None, None
        _, sum_vz, sum_v = _run_native_backward(v, x, weight, mean, invstd)
        projected_vg = sum_vg - inverse_count * (sum_v * sum_g + sum_vz * sum_gz)
        adjusted_v_weight = v_weight - gain * inverse_count * sum_vz
        grad_g = combine_terms(adjusted_v_weight, v_bias - gain * inverse_count * sum_v, (gain, v))
        g_factor, v_factor = invstd * adjusted_v_weight, -invstd * gain * inverse_count * sum_gz
        z_factor = -inverse_count * (g_factor * sum_gz + v_factor * sum_vz + gain * invstd * projected_vg)
        constant = -inverse_count * (g_factor * sum_g + v_factor * sum_v)
        grad_x = combine_terms(z_factor, constant, (g_factor, g), (v_factor, v))
        return grad_g, grad_x, invstd * projected_vg, None, None, None


def _run_native_backward(
    g: Tensor, x: Tensor, weight: Tensor, mean: Tensor, invstd: Tensor, needs_grad_x: bool = False
) -> Any:
    """w P(g), Σgz and Σg, from torch's kernel."""
    output_mask = [needs_grad_x, True, True]
    return torch.ops.aten.native_batch_norm_backward(g, x, weight, None, None, mean, invstd, True, 0, output_mask)


def _view_as_channels(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 2))
