"""Data returned by a user-defined function."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from bigbatch.core.data_wrapping import as_data
from bigbatch.core.datasets import Data, MapStyleData
from bigbatch.core.errors import BigbatchError
from bigbatch.data.splits import SPLIT_NAMES, Kind, Splits


def read_from_function(
    function: Callable[[], Any], reference: str, *, kind: Kind | None = None, workers: int | None = None
) -> Splits:
    result = function()
    if isinstance(result, tuple | list) and len(result) in (2, 3) and not any(hasattr(item, "ndim") for item in result):
        names = ("train", "test") if len(result) == 2 else ("train", "validation", "test")
        result = dict(zip(names, result, strict=True))
    if not isinstance(result, Mapping) or not result.keys() <= SPLIT_NAMES.keys() or result.get("train") is None:
        detail = f" with the keys {', '.join(map(str, result))}" if isinstance(result, Mapping) else ""
        detail += f" of {', '.join(type(item).__name__ for item in result[:6])}" if isinstance(result, tuple) else ""
        raise BigbatchError(
            f"{reference!r} returned a {type(result).__name__}{detail}. Return (train, test), "
            "(train, validation, test) or a mapping with those keys. Each split is (x, y) tensors, a Dataset or a "
            "DataLoader, as in ((x, y), (x_test, y_test))."
        )

    def convert_split(name: str) -> Data:
        data = as_data(result[name], f"the {name} split of {reference!r}")
        return replace(data, num_workers=workers) if isinstance(data, MapStyleData) and workers is not None else data

    splits = {SPLIT_NAMES[name]: convert_split(name) for name in result if result[name] is not None}
    return Splits.from_mapping(splits, kind=kind)
