"""LARS and LAMB: optimizers whose step for each tensor is proportional to that tensor's norm."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from bigbatch.core import optimizers
from bigbatch.optim.foreach import ForeachOptimizer


def _compute_norms(tensors: list[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors))


def _apply_trust_ratios(updates: list[Tensor], parameters: list[Tensor], ratios: Tensor, weight_decay: float) -> None:
    """Scale each update in place. Ratios of zero or infinity are skipped, as are undecayed biases and norms."""
    ratios = ratios.where((ratios > 0) & ratios.isfinite(), 1)
    for update, parameter, ratio in zip(updates, parameters, ratios, strict=True):
        if weight_decay or parameter.ndim > 1:
            update.mul_(ratio)


class LARS(ForeachOptimizer):
    """SGD with momentum on `r (g + λw)`, where each tensor has `r = trust_coefficient |w| / (|g| + λ|w|)`.

    `r` is 1 where a norm is zero, and for undecayed biases and norms. You, Gitman and Ginsburg, 2017.

    Example:
        >>> optimizer = LARS(torch.nn.Linear(4, 2).parameters(), lr=5.0, weight_decay=1e-4)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        *,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        trust_coefficient: float = 1e-3,
        dampening: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        defaults = {"momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        defaults |= {"weight_decay": weight_decay, "trust_coefficient": trust_coefficient}
        optimizers.LARS.from_dict(defaults | {"lr": float(lr) or 1})  # a scheduler may start from zero
        super().__init__(params, defaults | {"lr": lr})

    def _update_parameters(self, group: dict[str, Any], parameters: list[Tensor], gradients: list[Tensor]) -> None:
        weight_decay, momentum = group["weight_decay"], group["momentum"]
        weight_norms, gradient_norms = _compute_norms(parameters), _compute_norms(gradients)
        ratios = group["trust_coefficient"] * weight_norms / (gradient_norms + weight_decay * weight_norms)
        updates = list(torch._foreach_add(gradients, parameters, alpha=weight_decay))
        _apply_trust_ratios(updates, parameters, ratios * (gradient_norms > 0), weight_decay)
        if momentum:
            buffers = self._get_buffers("momentum_buffer", parameters)
            torch._foreach_mul_(buffers, momentum)
            torch._foreach_add_(buffers, updates, alpha=1 - group["dampening"])
            updates = list(torch._foreach_add(updates, buffers, alpha=momentum)) if group["nesterov"] else buffers
        torch._foreach_sub_(parameters, torch._foreach_mul(updates, group["lr"]))


class LAMB(ForeachOptimizer):
    """Steps by `lr u |w| / |u|` for each tensor, where `u = m / (√v + eps) + λw` is AdamW's update.

    So `lr` is the relative change of a tensor in one step, from the first step on. The ratio is 1 where a norm is
    zero, and for undecayed biases and norms. You et al., 2020.

    Example:
        >>> optimizer = LAMB(torch.nn.Linear(4, 2).parameters(), lr=1e-2, weight_decay=0.01)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
    ) -> None:
        defaults = {"betas": betas, "eps": eps, "weight_decay": weight_decay}
        optimizers.LAMB.from_dict(defaults | {"lr": float(lr) or 1})
        super().__init__(params, defaults | {"lr": lr})

    def _update_parameters(self, group: dict[str, Any], parameters: list[Tensor], gradients: list[Tensor]) -> None:
        updates = self._compute_adam_updates(parameters, gradients, group["betas"], group["eps"])
        torch._foreach_add_(updates, parameters, alpha=group["weight_decay"])
        ratios = _compute_norms(parameters) / _compute_norms(updates)
        _apply_trust_ratios(updates, parameters, ratios, group["weight_decay"])
        torch._foreach_sub_(parameters, torch._foreach_mul(updates, group["lr"]))
