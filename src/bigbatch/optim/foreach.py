"""The base of the optimizers that compute a whole group's updates with `torch._foreach` kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


class ForeachOptimizer(Optimizer):
    """A step reads nothing back to the host, so it can be captured in a CUDA graph if `lr` is a tensor."""

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            if parameters := [parameter for parameter in group["params"] if parameter.grad is not None]:
                self._update_parameters(group, parameters, [parameter.grad.to_dense() for parameter in parameters])
        return loss

    def _update_parameters(self, group: dict[str, Any], parameters: list[Tensor], gradients: list[Tensor]) -> None:
        raise NotImplementedError

    def _get_buffers(self, key: str, parameters: list[Tensor], like: list[Tensor] | None = None) -> list[Tensor]:
        """Return each parameter's state under `key`, initially zeros like the parameter or its entry in `like`."""
        for parameter, template in zip(parameters, like or parameters, strict=True):
            if key not in self.state[parameter]:
                self.state[parameter][key] = torch.zeros_like(template)
        return [self.state[parameter][key] for parameter in parameters]

    def _compute_adam_updates(
        self, parameters: list[Tensor], gradients: list[Tensor], betas: tuple[float, float], eps: float
    ) -> list[Tensor]:
        """Advance Adam's moments, in the gradients' dtype, and return the bias-corrected `m / (√v + eps)`."""
        beta1, beta2 = betas
        means, squares = (self._get_buffers(key, parameters, gradients) for key in ("exp_avg", "exp_avg_sq"))
        torch._foreach_lerp_(means, gradients, 1 - beta1)
        torch._foreach_mul_(squares, beta2)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - beta2)

        steps = self._increment_steps(parameters).to(torch.promote_types(gradients[0].dtype, torch.float32))
        denominators = torch._foreach_div(squares, (1 - beta2**steps).unbind())
        torch._foreach_sqrt_(denominators)
        torch._foreach_add_(denominators, eps)
        updates = list(torch._foreach_div(means, (1 - beta1**steps).unbind()))
        torch._foreach_div_(updates, denominators)
        return updates

    def _increment_steps(self, parameters: list[Tensor]) -> Tensor:
        for parameter in parameters:
            state = self.state[parameter]
            # load_state_dict leaves a step count on whichever device it was read to.
            state["step"] = (state["step"] if "step" in state else torch.zeros(())).to(parameter.device)
        steps = [self.state[parameter]["step"] for parameter in parameters]
        torch._foreach_add_(steps, 1)
        return torch.stack(steps)
