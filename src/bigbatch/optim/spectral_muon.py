"""Muon for every linear map of a model, with a learning rate that is the distance that each output row moves."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import batched
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim.optimizer import ParamsT, StateDict

from bigbatch.core import optimizers
from bigbatch.core.errors import BigbatchError
from bigbatch.optim.foreach import ForeachOptimizer
from bigbatch.optim.layouts import Layout, get_layouts
from bigbatch.optim.orthogonalize import orthogonalize, orthogonalize_whitened
from bigbatch.runtime.sharding import map_sharded, require_replicated

_COVARIANCE_DECAY = 0.9
_MAX_WHITENED_INPUTS = 1024
_MAX_CPU_BATCH_ENTRIES, _MAX_ACCELERATOR_BATCH_ENTRIES = 1 << 19, 1 << 25  # per rank; they bound the temporaries
_MIN_SHARDED_SIDE = 64  # the arithmetic per communicated entry is proportional to a matrix's shorter side


class SpectralMuon(ForeachOptimizer):
    """Orthogonalized Nesterov momentum for every matrix of `model`, and Adam for its vectors and embeddings.

    A matrix's update is the polar factor of its momentum, scaled to Frobenius norm `lr * sqrt(outputs)`, so the weights
    of each output move by about `lr`. Convolution groups, recurrent gates, packed attention projections and stacked
    experts are separate matrices. State is in float32 or wider, and half-precision weights keep their rounding error
    for the next step.

    Args:
        momentum: Also Adam's beta1.
        weight_decay: Decoupled, for matrices only. Use 0 for pretrained weights.
        vector_lr_scale: Adam's learning rate for biases and norms, as a multiple of `lr`.
        embedding_lr_scale: The same for embeddings, and for an output head that is tied to one.
        whitening: Above 0, decorrelate each matrix's inputs, as estimated from its gradients; 1 is typical. It fits
            faster and can generalize worse. It skips matrices of over 1,024 inputs, whose covariance is too large.
        params: Parameters or parameter groups of `model`, as for any torch optimizer. By default, all of them.
        process_group: Ranks that have identical gradients and all call `step`, such as a DDP model's `process_group`.
            They divide the orthogonalization between them. A copy of the optimizer does not keep the group.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> optimizer = SpectralMuon(model, lr=0.15, momentum=0.7, weight_decay=0.1)
    """

    process_group: ProcessGroup | None = None

    def __init__(
        self,
        model: nn.Module,
        lr: float | Tensor = 0.15,
        *,
        momentum: float = 0.7,
        weight_decay: float = 0.1,
        vector_lr_scale: float = 0.5,
        embedding_lr_scale: float = 0.5,
        whitening: float = 0.0,
        beta2: float = 0.95,
        eps: float = 1e-8,
        params: ParamsT | None = None,
        process_group: ProcessGroup | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise BigbatchError(
                f"SpectralMuon takes the model, whose layers define its parameters; got a {type(model).__name__}. "
                "To train only some parameters, use SpectralMuon(model, params=...)."
            )
        defaults = {
            "momentum": momentum,
            "weight_decay": weight_decay,
            "whitening": whitening,
            "beta2": beta2,
            "eps": eps,
        }
        defaults |= {"vector_lr_scale": vector_lr_scale, "embedding_lr_scale": embedding_lr_scale}
        optimizers.SpectralMuon.from_dict(defaults | {"lr": float(lr) or 1})  # a scheduler may start from zero
        if any(map(nn.parameter.is_lazy, model.parameters())):
            raise BigbatchError("the model has uninitialized lazy parameters. Run one forward pass first.")
        self._layouts, self.process_group = get_layouts(model), process_group
        self._verified_shapes: set[torch.Size] = set()
        super().__init__(model.parameters() if params is None else params, defaults | {"lr": lr})

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_layouts": self._layouts, "_verified_shapes": set()}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        # Parameters from outside the model, such as a loss's temperature, are classified by shape.
        external = [parameter for parameter in self.param_groups[-1]["params"] if parameter not in self._layouts]
        for parameter in external:
            self._layouts[parameter] = Layout("matrix" if parameter.ndim > 1 else "vector")

    def load_state_dict(self, state_dict: StateDict) -> None:
        super().load_state_dict(state_dict)  # casts state to its parameter's dtype, which rounds it for bfloat16
        indices = (index for group in state_dict["param_groups"] for index in group["params"])
        parameters = (parameter for group in self.param_groups for parameter in group["params"])
        for index, parameter in zip(indices, parameters, strict=True):
            for key, saved in state_dict["state"].get(index, {}).items():
                if (loaded := self.state[parameter][key]).dtype != saved.dtype:
                    self.state[parameter][key] = torch.empty_like(loaded, dtype=saved.dtype).copy_(saved)

    def _update_parameters(self, group: dict[str, Any], parameters: list[Tensor], gradients: list[Tensor]) -> None:
        gradient_by_parameter = dict(zip(parameters, gradients, strict=True))
        for layout, batch in self._iterate_batches(parameters):
            gradients = [_to_real_float(gradient_by_parameter[parameter]) for parameter in batch]
            if layout.kind == "matrix":
                with torch.autocast(batch[0].device.type, enabled=False):
                    updates = self._compute_matrix_updates(group, layout, batch, gradients)
            else:
                betas = group["momentum"], group["beta2"]
                updates = self._compute_adam_updates(batch, gradients, betas, group["eps"])
                torch._foreach_mul_(updates, group[f"{layout.kind}_lr_scale"])
            torch._foreach_mul_(updates, -group["lr"])
            self._add_updates(batch, updates)
            del updates  # free them before the next batch

    def _iterate_batches(self, parameters: list[Tensor]) -> Iterator[tuple[Layout, list[Tensor]]]:
        """Group trainable parameters by layout, dtype and device, and matrices also by shape, in bounded batches."""
        buckets: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
        for parameter in parameters:
            if parameter.requires_grad:
                layout = self._layouts[parameter]
                shape = parameter.shape if layout.kind == "matrix" else None
                buckets[layout, shape, parameter.dtype, parameter.device].append(parameter)
        rank_count = self.process_group.size() if self.process_group else 1
        for (layout, *_), bucket in buckets.items():
            max_entries = _MAX_CPU_BATCH_ENTRIES if bucket[0].is_cpu else _MAX_ACCELERATOR_BATCH_ENTRIES
            batch_size = rank_count * max(1, max_entries // max(1, *map(Tensor.numel, bucket)))
            for batch in batched(bucket, batch_size):
                yield layout, list(batch)

    def _compute_matrix_updates(
        self, group: dict[str, Any], layout: Layout, parameters: list[Tensor], gradients: list[Tensor]
    ) -> list[Tensor]:
        """Orthogonalize parameters of one shape in one batch."""
        buffers = self._get_buffers("momentum_buffer", parameters, gradients)
        torch._foreach_lerp_(buffers, gradients, 1 - group["momentum"])
        updates = list(torch._foreach_lerp(gradients, buffers, group["momentum"]))
        views = [layout.get_view(update) for update in updates]
        blocks = torch.cat(views) if len(views) > 1 else views[0]
        if group["whitening"] and blocks[0, 0].numel() <= _MAX_WHITENED_INPUTS:
            covariances = self._update_covariances(layout, parameters, gradients)
            function = partial(orthogonalize_whitened, damping=1 / group["whitening"])
            directions = self._map_matrices(function, blocks.flatten(2), covariances)
        else:
            directions = self._map_matrices(orthogonalize, blocks.flatten(2))
        row_norms = torch.linalg.matrix_norm(directions, keepdim=True) / math.sqrt(blocks.shape[1])
        directions.div_(row_norms.clamp_min(torch.finfo(row_norms.dtype).tiny))
        torch._foreach_copy_(views, directions.reshape(blocks.shape).chunk(len(views)))
        if group["weight_decay"]:
            torch._foreach_add_(updates, parameters, alpha=group["weight_decay"])
        return updates

    def _map_matrices(self, function: Callable[..., Tensor], matrices: Tensor, *others: Tensor) -> Tensor:
        """Return `function(matrices, *others)`, sharded over `process_group` if that saves time."""
        if self.process_group is None or len(matrices) == 1 or min(matrices.shape[1:]) < _MIN_SHARDED_SIDE:
            return function(matrices, *others)
        if matrices.shape not in self._verified_shapes:
            require_replicated(matrices, self.process_group, "SpectralMuon's gradients")
            self._verified_shapes.add(matrices.shape)
        return map_sharded(function, self.process_group, matrices, *others)

    def _update_covariances(self, layout: Layout, parameters: list[Tensor], gradients: list[Tensor]) -> Tensor:
        """Advance each matrix's moving average of `Gᵀ G`, and return them stacked."""
        blocks = torch.cat([layout.get_view(gradient) for gradient in gradients]).flatten(2)
        products = list((blocks.mT @ blocks).chunk(len(parameters)))
        covariances = self._get_buffers("covariance", parameters, products)
        torch._foreach_lerp_(covariances, products, 1 - _COVARIANCE_DECAY)
        return torch.cat(covariances)

    def _add_updates(self, parameters: list[Tensor], updates: list[Tensor]) -> None:
        if parameters[0].element_size() >= 4:
            torch._foreach_add_([_to_real_float(parameter) for parameter in parameters], updates)
            return
        # Kahan summation: bfloat16 alone would drop any update under 0.2% of the weight.
        errors = self._get_buffers("rounding_error", parameters, updates)
        torch._foreach_add_(errors, updates)
        torch._foreach_add_(errors, parameters)
        torch._foreach_copy_(parameters, errors)
        torch._foreach_sub_(errors, parameters)


def _to_real_float(tensor: Tensor) -> Tensor:
    """Return `tensor` as real numbers of at least 32 bits, sharing its memory unless it is in half precision."""
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor if tensor.element_size() >= 4 else tensor.float()
