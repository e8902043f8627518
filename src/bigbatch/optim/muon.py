"""torch's Muon for hidden matrices and its AdamW for the other parameters, as one optimizer: the recipe name `muon`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, ParamsT

from bigbatch.optim.layouts import get_layouts
from bigbatch.runtime.precision import avoid_emulated_bfloat16

_NOT_MATRICES = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)


def get_hidden_matrices(model: nn.Module) -> set[Tensor]:
    """Return the weight matrices and convolution kernels, except embeddings, stacked experts and the last layer's."""
    weights = {
        module: {
            tensor for name, tensor in module.named_parameters(recurse=False) if "weight" in name and tensor.ndim > 1
        }
        for module in model.modules()
    }
    matrices = [tensors for module, tensors in weights.items() if tensors and not isinstance(module, _NOT_MATRICES)]
    tables = [tensors for module, tensors in weights.items() if isinstance(module, _NOT_MATRICES)]
    experts = [parameter for parameter, layout in get_layouts(model).items() if layout.is_stacked]
    return set[Tensor]().union(*matrices).difference(*matrices[-1:], *tables, experts)


class Muon(Optimizer):
    """Orthogonalized momentum for the groups marked `"muon": True`, and AdamW for the others.

    A convolution kernel counts as a matrix with one row for each output channel. The update is scaled to the size of
    AdamW's, so one learning rate serves both. `build_optimizer` sorts a model's parameters into such groups.
    """

    def __init__(
        self, params: ParamsT, *, momentum: float = 0.95, nesterov: bool = True, ns_steps: int = 5, **adamw: Any
    ) -> None:
        defaults = {"muon": False, "momentum": momentum, "nesterov": nesterov, "ns_steps": ns_steps}
        super().__init__(params, torch.optim.AdamW([{"params": []}], **adamw).defaults | defaults)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        # torch's optimizers use this one's groups and state, so that saving and loading see a single optimizer.
        adamw = torch.optim.AdamW([{"params": []}])
        adamw.param_groups, adamw.state = [group for group in self.param_groups if not group["muon"]], self.state
        loss = adamw.step(closure)
        for group in self.param_groups:
            if group["muon"] and (weights := [weight for weight in group["params"] if weight.grad is not None]):
                self._update_matrices(group, weights)
        return loss

    @torch.no_grad()
    def _update_matrices(self, group: dict[str, Any], weights: list[Any]) -> None:
        # torch's Muon takes only 2-D parameters and reads `lr` on the host. A unit step from zero gives its direction.
        directions = [weight.new_zeros(len(weight), weight[0].numel()) for weight in weights]
        options = {key: group[key] for key in ("momentum", "nesterov", "ns_steps")}
        muon = torch.optim.Muon(directions, lr=1.0, weight_decay=0.0, adjust_lr_fn="match_rms_adamw", **options)
        for weight, direction in zip(weights, directions, strict=True):
            direction.grad = weight.grad.flatten(1)
            muon.state[direction] = self.state[weight]
        with avoid_emulated_bfloat16(weights[0].device):
            muon.step()
        for weight, direction in zip(weights, directions, strict=True):
            weight.add_(direction.view_as(weight).sub_(weight, alpha=group["weight_decay"]).mul_(group["lr"]))
