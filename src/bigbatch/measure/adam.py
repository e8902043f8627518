"""Adam's preconditioner, P = diag(sqrt(v) + eps), for preconditioned measurements."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from bigbatch.core.errors import BigbatchError
from bigbatch.measure.objective import Objective


@dataclass(frozen=True, eq=False)
class AdamState:
    """Adam's bias-corrected second moments by parameter name, and hyperparameters. `lr` sets the stability limit."""

    second_moments: Mapping[str, Tensor]
    lr: float | None = None
    beta1: float = 0.9
    eps: float = 1e-8


type AdamLike = torch.optim.Optimizer | Mapping[str, Tensor] | AdamState


def compute_preconditioner(objective: Objective, adam: AdamLike) -> tuple[Tensor, float | None]:
    """The inverse square root of P, flat, and the top eigenvalue of P⁻¹H above which Adam is unstable.

    That limit is (2 + 2 beta1) / ((1 - beta1) lr), or 38 / lr at beta1 = 0.9 (Cohen et al., 2022).
    A parameter with no second moment is never updated, so its entries are 0.
    """
    if isinstance(adam, torch.optim.Optimizer):
        adam = _read_optimizer_state(objective, adam)
    elif not isinstance(adam, AdamState):
        adam = AdamState(adam)
    shapes, moments = objective.model.shapes, adam.second_moments
    for name, moment in moments.items():
        if name not in objective.model.frozen_names and shapes.get(name) != moment.shape:
            raise BigbatchError(
                f"the second moment {name!r}, of shape {tuple(moment.shape)}, matches no parameter of the model. "
                "Use the names of model.named_parameters()."
            )
    if not moments.keys() & shapes.keys():
        raise BigbatchError("Adam has no second moments for this model. Pass the optimizer that trained it.")
    flat = objective.model.flatten({name: moments.get(name, torch.tensor(torch.inf)) for name in shapes})
    limit = (2 + 2 * adam.beta1) / ((1 - adam.beta1) * adam.lr) if adam.lr else None
    return flat.sqrt_().add_(adam.eps).rsqrt_(), limit


def _read_optimizer_state(objective: Objective, optimizer: torch.optim.Optimizer) -> AdamState:
    """Scale each group's P by max(lr) / lr, so that one stability limit applies to all parameter groups."""
    names = dict(zip(map(id, objective.model.original_parameters), objective.model.shapes, strict=True))
    max_lr_group = max(optimizer.param_groups, key=lambda group: float(group["lr"]))
    max_lr, denominators = float(max_lr_group["lr"]), {}
    for group in optimizer.param_groups:
        lr_ratio = float(group["lr"]) / max_lr if max_lr else 1.0
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            if id(parameter) in names and "exp_avg_sq" in state and lr_ratio:
                moment = state.get("max_exp_avg_sq", state["exp_avg_sq"]).to(objective.weights.dtype)
                corrected_moment = moment / (1 - float(group["betas"][1]) ** float(state["step"]))
                denominators[names[id(parameter)]] = corrected_moment.sqrt_().add_(group["eps"]).div_(lr_ratio)
    beta1 = float(max_lr_group.get("betas", [0.9])[0])
    moments = {name: denominator.square_() for name, denominator in denominators.items()}
    return AdamState(moments, max_lr, beta1, eps=0.0)
