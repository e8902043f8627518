"""State dicts as safetensors files, which contain no code, with a checksum to detect corruption."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from bigbatch.core.files import write_atomically
from bigbatch.store.format import CorruptFileError

type StateDict = dict[str, Tensor]


def copy_to_cpu(tensors: Mapping[str, Any]) -> StateDict:
    """Return dense, contiguous copies. Tied weights are duplicated; loading them into a model ties them again."""
    return {
        name: tensor.detach().to_dense().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
        if isinstance(tensor, Tensor)
    }


def get_raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def write_tensors(path: Path, tensors: Mapping[str, Any], metadata: Mapping[str, Any] | None = None) -> None:
    state, metadata_json = copy_to_cpu(tensors), json.dumps(metadata or {})
    header = {"notes": metadata_json, "crc32": _compute_checksum(state, metadata_json)}
    write_atomically(path, safetensors.torch.save(state, header))


def read_tensors(path: Path) -> tuple[StateDict, dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise CorruptFileError(path, error) from None
    if header.get("crc32") != _compute_checksum(tensors, header.get("notes", "")):
        raise CorruptFileError(path, "its checksum does not match")
    return tensors, json.loads(header["notes"])


def _compute_checksum(tensors: StateDict, metadata_json: str) -> str:
    checksum = zlib.crc32(metadata_json.encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(get_raw_bytes(tensors[name]), zlib.crc32(name.encode(), checksum))
    return f"{checksum:08x}"
