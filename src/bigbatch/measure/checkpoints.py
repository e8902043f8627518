"""Reads checkpoint files and `save_pretrained` directories without running code from them."""

import json
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from bigbatch.core.errors import BigbatchError

_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net")
_WEIGHTS_FILE_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)


def read_checkpoint(path: str | Path) -> Mapping[str, Any]:
    """Read a safetensors file, a `torch.save` file, or a `save_pretrained` directory, which may be sharded."""
    path = Path(path)
    if weights_file := find_weights_file(path):
        path = weights_file
    elif path.is_dir():
        raise BigbatchError(f"{path} has none of {', '.join(_WEIGHTS_FILE_NAMES)}. Pass a weights file.")
    if not path.name.endswith(".index.json"):
        return _read_file(path)
    try:
        shards = {path.with_name(name) for name in json.loads(path.read_bytes())["weight_map"].values()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        raise BigbatchError(f"{path} has no valid weight_map of file names. Save the model again.") from None
    return {name: tensor for shard in sorted(shards) for name, tensor in _read_file(shard).items()}


def find_weights_file(directory: Path) -> Path | None:
    """Return the weights file or shard index that `save_pretrained` wrote in `directory`, if there is one."""
    return next(filter(Path.is_file, (directory / name for name in _WEIGHTS_FILE_NAMES)), None)


def get_state_dict(checkpoint: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the entry under a conventional key, or else the only entry that is a state dict, or else `checkpoint`."""
    for key in _STATE_DICT_KEYS:
        if isinstance(entry := checkpoint.get(key), Mapping) and entry:
            return get_state_dict(entry)
    entries = [entry for entry in checkpoint.values() if isinstance(entry, Mapping) and _has_tensors(entry)]
    return entries[0] if len(entries) == 1 and not _has_tensors(checkpoint) else checkpoint


def _has_tensors(mapping: Mapping[str, Any]) -> bool:
    return any(isinstance(value, Tensor) for value in mapping.values())


def _read_file(path: Path) -> Mapping[str, Any]:
    if not path.is_file():
        raise BigbatchError(f"{path}: no such file. Expected a .pt, .ckpt or .safetensors file.")
    is_safetensors = path.suffix.lower() == ".safetensors"
    if not is_safetensors and not zipfile.is_zipfile(path):
        raise BigbatchError(
            f"{path} is damaged, or is not in the zip format that torch.save has written since PyTorch 1.6. "
            "Save it again."
        )
    try:
        content = safetensors.torch.load_file(path) if is_safetensors else _load_without_objects(path)
    except (pickle.UnpicklingError, TypeError):
        content = None
    except (OSError, RuntimeError, EOFError, SafetensorError, LookupError, ValueError) as error:
        cause = str(error).partition("\n")[0][:80] or "unexpected end of file"
        raise BigbatchError(f"{path} is damaged or is not a weights file ({cause}). Save it again.") from None
    if not isinstance(content, Mapping) or not _has_tensors(get_state_dict(content)):
        raise BigbatchError(
            f"{path} has no single state dict, or contains objects whose loading could run code. "
            "Save only the weights, with torch.save(model.state_dict(), path)."
        )
    return content


def _load_without_objects(path: Path) -> Any:
    """Load with `weights_only=True`. Each class or function that it would reject is replaced, and never imported."""
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    replacements: list[Any] = [
        (_ListPlaceholder if name == "collections.deque" else _Placeholder, name) for name in names
    ]
    with torch.serialization.safe_globals(replacements):
        return torch.load(path, map_location="cpu", weights_only=True)


class _DiscardedState(dict[str, Any]):
    def update(self, *_args: Any, **_kwargs: Any) -> None:
        """Accept pickled state of any type, such as the tuple of a NumPy array."""


class _Placeholder:
    """Constructs an OrderedDict: the only type whose items and attributes torch's unpickler can both set."""

    def __new__(cls, *_args: Any) -> Any:
        instance: OrderedDict[Any, Any] = OrderedDict()
        instance.__dict__ = _DiscardedState()
        return instance


class _ListPlaceholder:
    def __new__(cls, *_args: Any) -> Any:
        return []
