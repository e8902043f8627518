"""Matches the weights of a module, a state dict or a checkpoint to a model's parameters and buffers."""

import copy
import sys
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from bigbatch.core.errors import BigbatchError
from bigbatch.core.forward import unwrap_model
from bigbatch.measure.checkpoints import get_state_dict, read_checkpoint

type Weights = nn.Module | Mapping[str, Any] | str | Path


def match_weights(source: Weights, model: nn.Module) -> dict[str, Tensor]:
    """The tensors of `source`, keyed by the parameter and buffer names of `model`.

    A checkpoint may nest them under a key such as `state_dict`, add a wrapper's prefix, or store a tied weight
    under any one of its names.
    """
    model_tensors = _get_named_tensors(model)
    model_names = set(map(_clean_name, model_tensors))
    tensors = _strip_common_prefix(_read_tensors(source, model), model_names)
    if tensors.keys() - model_names:
        # A model of either library implies that the library is imported.
        if "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel):
            tensors = _convert_peft_adapter(tensors, model)
        elif "transformers" in sys.modules and isinstance(model, sys.modules["transformers"].PreTrainedModel):
            tensors = _convert_transformers_layout(tensors, model)

    aliases = defaultdict(list)
    for name, tensor in model_tensors.items():
        aliases[id(tensor)].append(name)
    persistent_names = model.state_dict().keys()
    matches: dict[str, Tensor] = {}
    for names in aliases.values():
        match = next((tensors[name] for name in map(_clean_name, names) if name in tensors), None)
        if match is not None and match.shape == model_tensors[names[0]].shape:
            matches |= dict.fromkeys(names, match)
        elif names[0] in persistent_names and not names[0].endswith("num_batches_tracked"):
            raise _create_mismatch_error(names[0], model_tensors[names[0]], match)
    if unexpected := sorted(tensors.keys() - model_names):
        raise _create_mismatch_error(unexpected[0], None, tensors[unexpected[0]])
    return matches


def load_matching_weights(model: nn.Module, source: Weights) -> nn.Module:
    model.load_state_dict(match_weights(source, model), strict=False)
    return model


def get_model_hint(value: object) -> str:
    """An error message suffix for an object, such as a Run, that was passed instead of its model."""
    return " Pass its .model." if isinstance(getattr(value, "model", None), nn.Module) else ""


def _read_tensors(source: Weights, model: nn.Module) -> dict[str, Tensor]:
    if isinstance(source, nn.Module):
        return _clean_names(_get_named_tensors(unwrap_model(source)))
    checkpoint = read_checkpoint(source) if isinstance(source, str | Path) else source
    if not isinstance(checkpoint, Mapping):
        description = f"{type(source).__name__}.{get_model_hint(source)}"
        raise BigbatchError(f"expected a model, a state dict or a weights file; got a {description}")
    tensors = _clean_names(get_state_dict(checkpoint))
    return _select_submodule(tensors, model) if "pytorch-lightning_version" in checkpoint else tensors


def _strip_common_prefix(tensors: dict[str, Tensor], model_names: set[str]) -> dict[str, Tensor]:
    """Strip a prefix such as `module.`, if that makes any name match."""
    stripped = tensors
    while not stripped.keys() & model_names:
        if len({name.partition(".")[0] for name in stripped}) != 1:
            return tensors
        stripped = {name.partition(".")[2]: tensor for name, tensor in stripped.items() if "." in name}
    return stripped


def _select_submodule(tensors: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """Select `model` from a LightningModule, which may also hold the state of a loss, metrics or other networks."""
    shapes = {name: tensor.shape for name, tensor in _clean_names(dict(model.named_parameters())).items()}
    first_name = next(iter(shapes), "")
    prefixes = [name.removesuffix(first_name) for name in tensors if f".{name}".endswith(f".{first_name}")]
    prefixes = [
        prefix
        for prefix in prefixes
        if all(prefix + name in tensors and tensors[prefix + name].shape == shape for name, shape in shapes.items())
    ]
    if not prefixes or "" in prefixes:
        return tensors
    if len(prefixes) > 1:
        raise BigbatchError(
            f"the checkpoint has weights for the model under each of the prefixes {', '.join(map(repr, prefixes))}. "
            "Pass the whole LightningModule as the model, or save the state_dict of one submodule."
        )
    return {name.removeprefix(prefixes[0]): tensor for name, tensor in tensors.items() if name.startswith(prefixes[0])}


def _convert_peft_adapter(tensors: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """Combine a saved adapter with the base weights of `model`. Any other tensors are returned unchanged."""
    import peft

    expected = peft.get_peft_model_state_dict(model, save_embedding_layers=False)  # "auto" may query the Hub
    if not any(name in tensors for name in expected.keys() - model.state_dict().keys()):
        return tensors
    for name, tensor in expected.items():
        if name not in tensors or tensors[name].shape != tensor.shape:
            raise _create_mismatch_error(name, tensor, tensors.get(name))
    result: Any = peft.set_peft_model_state_dict(loaded := copy.deepcopy(model), tensors)
    if result.unexpected_keys:
        raise BigbatchError(f"the saved adapter has {result.unexpected_keys[0]!r}, but the model does not.")
    return _clean_names(_get_named_tensors(loaded))


def _convert_transformers_layout(tensors: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    """`save_pretrained` writes the original layout of an architecture, which `from_pretrained` converts."""
    try:
        loaded, info = type(model).from_pretrained(
            None,
            config=copy.deepcopy(model.config),
            state_dict=dict(tensors),
            dtype=model.dtype,
            output_loading_info=True,
        )
    except (RuntimeError, TypeError, ValueError):  # the caller names the first tensor that does not match
        return tensors
    is_complete = not any(info[key] for key in ("missing_keys", "unexpected_keys", "mismatched_keys"))
    return loaded.state_dict() if is_complete else tensors


def _clean_names(tensors: Mapping[str, Any]) -> dict[str, Tensor]:
    return {_clean_name(name): value for name, value in tensors.items() if isinstance(value, Tensor)}


def _get_named_tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])


def _clean_name(name: object) -> str:
    return str(name).replace("_orig_mod.", "")


def _create_mismatch_error(name: str, expected: Tensor | None, actual: Tensor | None) -> BigbatchError:
    first, second = ("missing" if value is None else f"of shape {tuple(value.shape)}" for value in (expected, actual))
    return BigbatchError(
        f"the two sets of weights have different shapes: {name!r} is {first} in the model and {second} in the other. "
        "Both must come from the same architecture."
    )
