"""Runs the user's model at arbitrary weights without modifying it.

During a pass, each module's `__dict__` is swapped for a private copy, which receives any writes. Unlike a deep copy,
this supports modules that hold locks, files or closures over themselves, and does not duplicate frozen weights.
"""

import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn

from bigbatch.core import batches
from bigbatch.core.batches import Batch
from bigbatch.core.batchnorm import BatchNorm, find_batchnorm_layers
from bigbatch.core.errors import BigbatchError
from bigbatch.core.forward import unwrap_model
from bigbatch.core.seeding import use_seed
from bigbatch.measure.autograd_checks import DETACHED_CHECKPOINT_WARNING, translate_torch_errors
from bigbatch.measure.kernels import Kernels
from bigbatch.measure.weights import Weights, get_model_hint, match_weights
from bigbatch.runtime.differentiable import enable_derivatives, get_derivative_overrides

type Point = tuple[Tensor, Mapping[str, Tensor]]
"""Flat trainable weights, and any frozen parameters or buffers that differ from the model's."""

_CONTAINER_TYPES = (dict, OrderedDict, list, set)
_HOOK_ATTRIBUTES = frozenset(key for key in vars(nn.Module()) if "hook" in key)


class FunctionalModel:
    """A snapshot of a model, in evaluation mode and in at least float32.

    Attributes:
        weights: The trainable parameters as one flat vector.
        shapes: Their shapes by name, in the order of `module.parameters()`.
        constants: The frozen parameters and the buffers, by name.
        original_parameters: The user's trainable parameter objects, which key an optimizer's state.
        training_batchnorms: The BatchNorm layers that use batch statistics during training.
    """

    def __init__(self, module: nn.Module, device: torch.device | None) -> None:
        _validate_module(module)
        self.module = module = unwrap_model(module)
        trainable = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
        frozen = {name: parameter for name, parameter in module.named_parameters() if not parameter.requires_grad}
        self.original_parameters = list(trainable.values())
        self.shapes = {name: parameter.shape for name, parameter in trainable.items()}
        self._sizes = [parameter.numel() for parameter in trainable.values()]
        self.device = device or self.original_parameters[0].device
        self.dtype = reduce(torch.promote_types, (parameter.dtype for parameter in trainable.values()), torch.float32)
        self.weights = self.flatten(trainable)

        # An embedding with max_norm modifies its weight in place, so even a frozen one must be copied.
        self._modifies_weights = any(getattr(submodule, "max_norm", None) for submodule in module.modules())
        self.constants = {name: self._move_tensor(value, copy=self._modifies_weights) for name, value in frozen.items()}
        self.constants |= {name: self._move_tensor(buffer, copy=True) for name, buffer in module.named_buffers()}
        self.frozen_names = frozenset(frozen)

        self.kernels = Kernels()
        self._modules = list(module.modules())
        self._states = [self._copy_state(submodule) for submodule in self._modules]
        names = {id(tensor): name for name, tensor in (*module.named_parameters(), *module.named_buffers())}
        self._slots: dict[str, list[tuple[dict[str, Any], str]]] = defaultdict(list)  # tied weights have several
        for state in self._states:
            for registry in (state["_parameters"], state["_buffers"]):
                for key, tensor in registry.items():
                    if tensor is not None:
                        self._slots[names[id(tensor)]].append((registry, key))
        self.training_batchnorms = self._find_training_batchnorms()

    def move_batch(self, batch: Batch) -> Batch:
        return batches.map_tensors(self._move_tensor, batch)

    def unflatten(self, flat: Tensor) -> list[Tensor]:
        """Views of `flat`, of shape (..., dimension), in the shapes of the trainable parameters."""
        views, leading_shape = flat.split_with_sizes(self._sizes, -1), flat.shape[:-1]
        return [view.view(leading_shape + shape) for view, shape in zip(views, self.shapes.values(), strict=True)]

    def flatten(self, tensors: Mapping[str, Tensor]) -> Tensor:
        flat = torch.empty(sum(self._sizes), dtype=self.dtype, device=self.device)
        for name, view in zip(self.shapes, self.unflatten(flat), strict=True):
            view.copy_(tensors[name].detach())
        return flat

    @torch.inference_mode(False)
    def read_point(self, source: Weights) -> tuple[Tensor, dict[str, Tensor]]:
        """The flat trainable weights of `source`, and those of its constants that differ from this model's."""
        tensors = match_weights(source, self.module)
        constants = {name: self._move_tensor(tensors[name], copy=True) for name in self.constants if name in tensors}
        overrides = {name: tensor for name, tensor in constants.items() if not tensor.equal(self.constants[name])}
        return self.flatten(tensors), overrides

    def use_batch_statistics(self) -> None:
        for module, state in zip(self._modules, self._states, strict=True):
            if module in self.training_batchnorms or isinstance(module, nn.modules.instancenorm._InstanceNorm):
                state.update(training=True, track_running_stats=False, momentum=0.0)

    @contextmanager
    def activate(self, weights: Tensor, *, order: int, seed: int) -> Iterator[list[Tensor]]:
        """Within the block, `self.module` has `weights` and derivatives up to `order`. Yields its parameters."""
        self.kernels.use_fused_layers = order == 2 and self.kernels.is_fusion_verified
        with (
            use_seed(seed, self.device),
            enable_derivatives(self.device, order),
            warnings.catch_warnings(),
            translate_torch_errors(),
        ):
            warnings.filterwarnings("ignore", DETACHED_CHECKPOINT_WARNING)  # check_graph reports it if relevant
            yield from self._swap_states(self.set_point(weights))

    def set_point(self, weights: Tensor, overrides: Mapping[str, Tensor] | None = None) -> list[Tensor]:
        """Change the weights inside `activate`. Returns the new trainable parameters."""
        views = self.unflatten(self._move_tensor(weights, copy=self._modifies_weights))
        parameters: list[Tensor] = [nn.Parameter(view) for view in views]
        self.set_tensors({**self.constants, **(overrides or {}), **dict(zip(self.shapes, parameters, strict=True))})
        return parameters

    def set_tensors(self, tensors: Mapping[str, Tensor | None]) -> None:
        """Replace parameters and buffers by name."""
        for name, tensor in tensors.items():
            for registry, key in self._slots[name]:
                registry[key] = tensor

    @contextmanager
    def preserve_model_state(self) -> Iterator[None]:
        """Revert the block's changes to module attributes, such as cached activations."""
        values = (value for state in self._states for key, value in state.items() if key not in _HOOK_ATTRIBUTES)
        containers = self._states + [value for value in values if type(value) in _CONTAINER_TYPES]
        snapshots = [container.copy() for container in containers]
        try:
            yield
        finally:
            for container, snapshot in zip(containers, snapshots, strict=True):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(snapshot)

    def _move_tensor(self, tensor: Tensor, *, copy: bool = False) -> Tensor:
        dtype = self.dtype if tensor.is_floating_point() else None
        return tensor.detach().to(self.device, dtype, copy=copy or tensor.is_inference())

    def _find_training_batchnorms(self) -> list[BatchNorm]:
        """A layer can be frozen by `requires_grad_(False)`, by `eval()`, or by a custom `train` method."""
        layers = [layer for layer in find_batchnorm_layers(self.module) if not _is_frozen(layer, self.module)]
        if layers and any(type(module).train is not nn.Module.train for module in self._modules):
            with contextmanager(self._swap_states)(self.set_point(self.weights)):
                self.module.train()
                layers = [layer for layer in layers if layer.training or not layer.track_running_stats]
            for state in self._states:
                state["training"] = False
        return layers

    def _swap_states(self, parameters: list[Tensor]) -> Iterator[list[Tensor]]:
        # A single call into C restores every module, so a second Ctrl-C cannot interrupt it.
        restore = map(object.__setattr__, self._modules, repeat("__dict__"), list(map(vars, self._modules)))
        try:
            list(map(object.__setattr__, self._modules, repeat("__dict__"), self._states))
            yield parameters
        finally:
            list(restore)
            self.set_tensors(dict.fromkeys(self.shapes))

    def _copy_state(self, module: nn.Module) -> dict[str, Any]:
        state: dict[str, Any] = dict(vars(module), training=False)
        for key, value in state.items():
            if type(value) in _CONTAINER_TYPES:
                state[key] = value.copy()
            elif isinstance(value, Tensor) and value.is_floating_point() and not value.requires_grad:
                state[key] = self._move_tensor(value, copy=True)
        state["_modules"] = {
            key: child if child is None else unwrap_model(child) for key, child in module._modules.items()
        }
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            state["sparse"] = False
        return state | get_derivative_overrides(module) | self.kernels.get_overrides(module)


def _validate_module(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise BigbatchError(f"the model must be an nn.Module; got a {type(model).__name__}.{get_model_hint(model)}")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise BigbatchError("a TorchScript module cannot be measured. Pass the original nn.Module.")
    parameters = list(model.parameters())
    if any(nn.parameter.is_lazy(parameter) or parameter.is_meta for parameter in parameters):
        raise BigbatchError("the model has uninitialized parameters. Load its weights, or run it on a batch.")
    if any(parameter.is_complex() for parameter in parameters):
        raise BigbatchError("complex parameters cannot be measured. Store them as real pairs with torch.view_as_real.")
    if not any(parameter.requires_grad and parameter.numel() for parameter in parameters):
        raise BigbatchError("the model has no trainable parameters. Call model.requires_grad_() first.")


def _is_frozen(layer: BatchNorm, model: nn.Module) -> bool:
    has_frozen_parameters = layer.affine and not any(parameter.requires_grad for parameter in layer.parameters())
    return layer.track_running_stats and (has_frozen_parameters or (model.training and not layer.training))
