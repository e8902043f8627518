"""Helpers for the nested tables of a study file: dotted keys and percentages."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import Any

from bigbatch.core.errors import BigbatchError
from bigbatch.core.spec import expand_to_table

type Table = dict[str, Any]

_PERCENTAGE = re.compile(r"(\d+(?:\.\d+)?) ?%")


def flatten_table(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf with its dotted key, so that `a.b = 1` equals `"a.b" = 1`. A range is a leaf."""
    for key, value in table.items():
        if isinstance(value, Mapping) and not value.keys() & {"first", "last", "count"}:
            yield from flatten_table(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def set_dotted_key(table: Any, key: str, value: Any) -> Any:
    """Return a copy of `table` with `key` set. In a list, such as `methods`, a key selects entries by name."""
    head, _, rest = key.partition(".")
    if isinstance(table, list):
        entries = list(map(expand_to_table, table))
        matches = [isinstance(entry, dict) and entry.get("name") == head for entry in entries]
        if not (rest and any(matches)):
            raise BigbatchError(f"no method has the setting {key!r}. List {head!r} in methods, and name a key of it.")
        return [
            set_dotted_key(entry, rest, value) if is_match else entry
            for entry, is_match in zip(entries, matches, strict=True)
        ]
    table = expand_to_table(table)
    if not isinstance(table, dict):
        raise BigbatchError(f"{table!r} is not a table, so it has no key {head!r}. Check the dotted key.")
    return table | {head: set_dotted_key(table.get(head, {}), rest, value) if rest else value}


def resolve_percentages(value: Any, get_data_size: Callable[[], int]) -> Any:
    """Replace each percentage in `value`, such as "10%", with that number of training examples."""
    if isinstance(value, Mapping):
        return {key: resolve_percentages(item, get_data_size) for key, item in value.items()}
    if isinstance(value, list):
        return [resolve_percentages(item, get_data_size) for item in value]
    if not (isinstance(value, str) and (match := _PERCENTAGE.fullmatch(value))):
        return value
    # Round up: otherwise ten batches of 10% leave a tiny eleventh batch, whose noisy step degrades the model.
    return math.ceil(get_data_size() * Fraction(match[1]) / 100)
