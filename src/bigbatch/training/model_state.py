"""Saving and loading model state, including attributes and buffers that the state dict omits."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bigbatch.core.errors import BigbatchError

_EXTRA_PREFIX = "~"


class ModelStateTracker:
    """Create before training. Numeric attributes and non-persistent buffers are saved only if they change."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._initial_extra_state = {name: tensor.clone() for name, tensor in _get_extra_state(model).items()}

    def state_dict(self) -> dict[str, Any]:
        """Return the model's state dict, plus any changed extra state under keys prefixed with `~`."""
        changed = {
            name: tensor
            for name, tensor in _get_extra_state(self._model).items()
            if name not in self._initial_extra_state or not tensor.equal(self._initial_extra_state[name])
        }
        return self._model.state_dict() | changed


def load_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    state = model.state_dict()
    expected = {name: tensor for name, tensor in state.items() if isinstance(tensor, Tensor)}
    loaded = {name: tensor for name, tensor in weights.items() if not name.startswith(_EXTRA_PREFIX)}
    for name in sorted(expected.keys() | loaded.keys()):
        if name not in expected or name not in loaded or expected[name].shape != loaded[name].shape:
            raise BigbatchError(f"the weights do not match the model at key {name!r}. Has the model's code changed?")
        layout = expected[name].layout
        state[name] = loaded[name] if layout == torch.strided else loaded[name].to_sparse(layout=layout)
    model.load_state_dict(state)
    for name in weights.keys() - loaded.keys():
        path, _, attribute = name.removeprefix(_EXTRA_PREFIX).rpartition(".")
        module, device = model.get_submodule(path), next(model.parameters()).device
        setattr(module, attribute, weights[name].to(device) if attribute in module._buffers else weights[name].item())


def _get_extra_state(model: nn.Module) -> dict[str, Tensor]:
    state = {}
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, int | float) and name != "training":
                state[f"{_EXTRA_PREFIX}{path}.{name}"] = torch.tensor(
                    value, dtype=torch.float64 if isinstance(value, float) else None
                )
        for name in module._non_persistent_buffers_set:
            if (buffer := module._buffers.get(name)) is not None and buffer.layout == torch.strided:
                state[f"{_EXTRA_PREFIX}{path}.{name}"] = buffer
    return state
