"""Convolutions and linear layers for Hessian-vector products, in 8 matrix products instead of autograd's 9.

A Hessian-vector product differentiates the weight gradient but never reads its value, so that is not computed.
Autograd also expresses a convolution's second derivative through transposed copies of the activations, which is
slower than the ordinary backward kernel used here.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

type _Gradients = tuple[Tensor | None, ...]


class BilinearMap(Protocol):
    """A layer whose output is linear in its input `x` and in its weight, plus a bias."""

    def compute_output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor: ...

    def compute_gradients(self, g: Tensor, x: Tensor, weight: Tensor, mask: tuple[bool, ...]) -> _Gradients:
        """The gradients of x, the weight and the bias for the output gradient `g`. None where `mask` is false."""


class LinearMap:
    def compute_output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        output = x.new_empty(*x.shape[:-1], len(weight))  # a custom function's output must not be a view
        rows, output_rows = x.reshape(-1, x.shape[-1]), output.view(-1, len(weight))
        if bias is None:
            torch.mm(rows, weight.T, out=output_rows)
        else:
            torch.addmm(bias, rows, weight.T, out=output_rows)
        return output

    def compute_gradients(self, g: Tensor, x: Tensor, weight: Tensor, mask: tuple[bool, ...]) -> _Gradients:
        rows = g.reshape(-1, len(weight))
        return (
            (rows @ weight).view(x.shape) if mask[0] else None,
            rows.T @ x.reshape(len(rows), -1) if mask[1] else None,
            rows.sum(0) if mask[2] else None,
        )


@dataclass(frozen=True)
class ConvolutionMap:
    """`layer` must have numeric padding with zeros."""

    layer: nn.Conv2d

    def compute_output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.layer._conv_forward(x, weight, bias)

    def compute_gradients(self, g: Tensor, x: Tensor, weight: Tensor, mask: tuple[bool, ...]) -> _Gradients:
        layer = self.layer
        geometry = layer.stride, layer.padding, layer.dilation, False, layer.output_padding, layer.groups
        gradients = torch.ops.aten.convolution_backward(g, x, weight, [len(weight)], *geometry, mask)
        return tuple(gradient if is_needed else None for gradient, is_needed in zip(gradients, mask, strict=True))


class FusedBilinear(torch.autograd.Function):
    """With `create_graph`, the gradients of the weight and the bias are placeholders, so both must be leaves."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, operation: BilinearMap) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.operation = operation
        return operation.compute_output(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> _Gradients:
        arguments = *grad_outputs, *ctx.saved_tensors, ctx.needs_input_grad[:3]
        if torch.is_grad_enabled():
            return *_FusedBilinearBackward.apply(*arguments, ctx.operation), None
        return *ctx.operation.compute_gradients(*arguments), None


class _FusedBilinearBackward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, g: Tensor, x: Tensor, weight: Tensor, mask: tuple[bool, ...], operation: BilinearMap
    ) -> _Gradients:
        ctx.save_for_backward(g, x, weight)
        ctx.set_materialize_grads(False)
        ctx.operation = operation
        return (
            operation.compute_gradients(g, x, weight, (True, False, False))[0] if mask[0] else None,
            weight.new_zeros(()).expand_as(weight) if mask[1] else None,
            weight.new_zeros(()).expand(len(weight)) if mask[2] else None,
        )

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> _Gradients:
        """`v_x`, `v_weight` and `v_bias` are the cotangents of the three outputs of `forward`."""
        if torch.is_grad_enabled():
            raise RuntimeError("a fused bilinear layer has no third derivative")
        (g, x, weight), (v_x, v_weight, v_bias), operation = ctx.saved_tensors, grad_outputs, ctx.operation
        _, needs_grad_x, needs_grad_weight, *_ = ctx.needs_input_grad
        grad_g = grad_x = grad_weight = None
        if v_weight is not None:
            grad_g = operation.compute_output(x, v_weight, v_bias)
            if needs_grad_x:
                grad_x = operation.compute_gradients(g, x, v_weight, (True, False, False))[0]
        if v_x is not None:
            term = operation.compute_output(v_x, weight, None)
            grad_g = term if grad_g is None else grad_g.add_(term)
            if needs_grad_weight:
                grad_weight = operation.compute_gradients(g, v_x, weight, (False, True, False))[1]
        return grad_g, grad_x, grad_weight, None, None
