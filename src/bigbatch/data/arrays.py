"""Inputs and labels from an `.npz` file or a directory of `.npy` files."""

import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bigbatch.core.datasets import TensorData
from bigbatch.core.errors import BigbatchError
from bigbatch.core.loss import IGNORE_INDEX
from bigbatch.data.checks import check_fits_in_memory, wrap_read_errors
from bigbatch.data.labels import check_class_count, encode_labels, infer_label_kind
from bigbatch.data.splits import (
    SPLIT_NAMES,
    TEST_FRACTION,
    Kind,
    Splits,
    describe_random_split,
    make_class_names,
    split_train_test,
)

type Array = NDArray[Any]

_ROLES = dict.fromkeys(("x", "inputs", "features", "images", "data"), "x")
_ROLES |= dict.fromkeys(("y", "label", "labels", "target", "targets"), "y")
_POSITIONAL_NAMES = {"arr_0": "x", "arr_1": "y"}
_CHANNEL_COUNTS = (1, 3, 4)


def read_arrays(
    path: Path,
    *,
    test_data: str | None = None,
    test_share: float = TEST_FRACTION,
    data_seed: int = 0,
    kind: Kind | None = None,
) -> Splits:
    """Read arrays named `x` and `y`, or `x_train`, `y_train`, `x_test` and so on."""
    arrays = _load_splits(path, "train")
    if test_data is not None:
        arrays["test"] = _load_splits(Path(test_data), "test")["test"]
    if len({(x.shape[1:], y.shape[1:], x.dtype == np.uint8) for x, y in arrays.values()}) > 1:
        shapes = "; ".join(f"{name} has {x.dtype} {x.shape} and {y.shape}" for name, (x, y) in arrays.items())
        raise BigbatchError(f"the splits of {path} must match in example shape and dtype: {shapes}.")
    labels = np.concatenate([y for _, y in arrays.values()])
    has_tokens = kind != "regression" and _is_token_data(*arrays["train"])
    kind = "classification" if has_tokens else kind
    targets, kind, classes = _convert_labels(labels, kind, f"the label array of {path}")
    if has_tokens:
        kind, classes = "language", make_class_names(max(len(classes), *(int(x.max()) + 1 for x, _ in arrays.values())))
    splits = {
        name: TensorData((torch.from_numpy(x.astype(np.int64)) if has_tokens else _convert_inputs(x), y))
        for (name, (x, _)), y in zip(arrays.items(), targets.split([len(y) for _, y in arrays.values()]), strict=True)
    }
    if random_split := len(splits) == 1:
        indices = split_train_test(path, splits["train"].size, test_share, data_seed)
        splits = {name: splits["train"].select_subset(rows) for name, rows in indices.items()}
    objective = "a continuous target" if kind == "regression" else f"{len(classes):,} classes"
    note = f"{path.name}: predicting {objective}." + (describe_random_split(splits) if random_split else "")
    return Splits.from_mapping(splits, kind=kind, classes=classes, is_random_split=random_split, note=note)


def _is_token_data(x: Array, y: Array) -> bool:
    """Whether these are integer sequences with a label at each position."""
    is_integer = {x.dtype.kind, y.dtype.kind} <= set("iu")
    return is_integer and x.shape == y.shape and x.ndim == 2 and x.shape[1] > 1 and y.max() > 1


def _load_splits(path: Path, default_split: str) -> dict[str, tuple[Array, Array]]:
    """Return `(inputs, labels)` by split. Arrays with no split in their name belong to `default_split`."""
    with wrap_read_errors(path, "NumPy arrays"):
        if path.is_dir():
            files = {file.stem: file for file in sorted(path.glob("*.npy"))}
            array_names = _match_array_names(path, list(files), default_split)
            arrays = {key: _load_npy(files[name]) for key, name in array_names.items()}
        else:
            with zipfile.ZipFile(path) as archive:
                check_fits_in_memory(path, sum(member.file_size for member in archive.infolist()))
            with np.load(path, allow_pickle=False) as archive:
                array_names = _match_array_names(path, archive.files, default_split)
                arrays = {key: np.asarray(archive[name]) for key, name in array_names.items()}
    for (split, role), array in arrays.items():
        _validate_array(array, f"{array_names[split, role]} in {path}", role, arrays[split, "x"].shape[:1])
    return {split: (arrays[split, "x"], arrays[split, "y"]) for split, _ in arrays}


def _load_npy(path: Path) -> Array:
    with wrap_read_errors(path, "a NumPy array"), path.open("rb") as file:
        check_fits_in_memory(path, path.stat().st_size)
        return np.lib.format.read_array(file, allow_pickle=False)


def _match_array_names(path: Path, names: list[str], default_split: str) -> dict[tuple[str, str], str]:
    array_names: dict[tuple[str, str], str] = {}
    for name in names:
        words = re.split(r"[_\- ]", (_POSITIONAL_NAMES.get(name, name) if len(names) == 2 else name).lower())
        splits = [SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES] or [default_split]
        role_name = "_".join(word for word in words if word not in SPLIT_NAMES)
        if role_name in _ROLES and (duplicate := array_names.setdefault((splits[0], _ROLES[role_name]), name)) != name:
            raise BigbatchError(f"{path} has both {duplicate} and {name}, which name the same array. Remove one.")
    required_splits = {default_split, *(split for split, _ in array_names)}
    if any((split, role) not in array_names for split in required_splits for role in "xy"):
        raise BigbatchError(
            f"{path} contains the arrays {', '.join(names) or '(none)'}. "
            "Name them x and y, or x_train, y_train, x_test and y_test."
        )
    return array_names


def _validate_array(array: Array, source: str, role: str, expected_rows: tuple[int, ...]) -> None:
    if array.dtype.kind not in ("biuf" if role == "x" else "biufUS") or not array.ndim or not array.size:
        raise BigbatchError(f"{source} must be numeric with one row per example; got {array.dtype} {array.shape}.")
    if array.shape[:1] != expected_rows:
        raise BigbatchError(f"{source} has {len(array):,} rows, but the inputs have shape {expected_rows}.")
    if array.dtype.kind == "f" and not (is_finite := np.abs(array) <= np.finfo(np.float32).max).all():
        index = np.unravel_index(is_finite.argmin(), array.shape)
        raise BigbatchError(f"{source} has {array[index]} in row {index[0]}. Values must be finite in float32.")


def _convert_inputs(array: Array) -> Tensor:
    """Convert to float32, with uint8 scaled to [0, 1] and images laid out as (channels, height, width)."""
    if array.ndim == 1 or (array.ndim == 3 and array.dtype == np.uint8):
        array = array[:, None]
    elif array.ndim == 4 and array.shape[3] in _CHANNEL_COUNTS and array.shape[1] not in _CHANNEL_COUNTS:
        array = array.transpose(0, 3, 1, 2)
    inputs = torch.from_numpy(np.require(array, np.float32, ["C", "W"]))
    return inputs.div_(255) if array.dtype == np.uint8 else inputs


def _convert_labels(labels: Array, kind: Kind | None, source: str) -> tuple[Tensor, Kind, tuple[str, ...]]:
    is_numeric = labels.dtype.kind in "biuf"
    if labels.shape[1:] == (1,):
        labels = labels[:, 0]
    if is_numeric and labels.ndim == 2 and kind != "regression" and np.isin(labels, (0, 1)).all():
        if (labels.sum(1) != 1).any():
            return torch.from_numpy(labels.astype(np.float32)), "multilabel", make_class_names(labels.shape[1])
        return torch.from_numpy(labels.argmax(1)), "classification", make_class_names(labels.shape[1])
    if labels.dtype.kind == "f" and labels.ndim > 1:  # multi-output regression, or class probabilities
        classes = make_class_names(labels.shape[1]) if kind == "classification" else ()
        return torch.from_numpy(labels.astype(np.float32)), kind or "regression", classes
    if kind is None and is_numeric and (labels.dtype.kind == "f" or labels.min() > labels.max() / 10):
        kind = infer_label_kind(labels, source)  # skipped for integers starting near 0: class indices
    if kind == "regression" and is_numeric:
        return torch.from_numpy(labels.astype(np.float32)), "regression", ()
    if labels.dtype.kind in "iu" and ((labels >= 0) | (labels == IGNORE_INDEX)).all():
        # Class indices are not renumbered: a user's model or an aligner's state list may depend on them.
        check_class_count(int(labels.max()) + 1, source)
        return torch.from_numpy(labels.astype(np.int64)), "classification", make_class_names(int(labels.max()) + 1)
    indices, classes = encode_labels(labels, source)
    return torch.from_numpy(indices), "classification", classes
