"""The base class of user-written configuration: recipes, run files and study files."""

import tomllib
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from bigbatch.core.errors import BigbatchError, make_unknown_name_error

MAX_TOML_BYTES = 1_000_000


class Spec(BaseModel):
    """An immutable, validated TOML table that rejects unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, table: Any) -> Any:
        if isinstance(table, Mapping):
            for key in table:
                if key in ("lr", "momentum", "weight_decay") and "optimizer" in cls.model_fields:
                    raise ValueError(f'{key} belongs to the optimizer: optimizer = {{ name = "sgd", {key} = ... }}.')
                if key not in cls.model_fields:
                    raise make_unknown_name_error("key", key, cls.model_fields)
                if isinstance(table[key], bool) and cls.model_fields[key].annotation in (int, float):
                    raise ValueError(f"{key} = {table[key]}: it should be a number.")
        return table

    @classmethod
    def from_dict(cls, table: Mapping[str, Any]) -> Self:
        """Validate a table, raising `BigbatchError` with the key, the value and the limit."""
        try:
            return cls.model_validate(table)
        except ValidationError as error:
            raise convert_validation_error(error) from None

    @classmethod
    def from_toml_file(cls, path: str | Path) -> Self:
        """Read and validate a TOML file. Errors name the file."""
        path = Path(path)
        if not path.is_file():
            raise BigbatchError(f"{path}: no such file. Check the path; it should name a TOML file.")
        if path.stat().st_size > MAX_TOML_BYTES:
            raise BigbatchError(f"{path} is over the limit of {MAX_TOML_BYTES:,} bytes for a TOML file.")
        try:
            return cls.from_dict(tomllib.loads(path.read_text(encoding="utf-8-sig")))
        except UnicodeDecodeError:
            raise BigbatchError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise BigbatchError(f"{path} is not valid TOML: {error}") from None
        except BigbatchError as error:
            raise BigbatchError(f"{path}: {error}") from None

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that are not None, as TOML- and JSON-serializable values."""
        return self.model_dump(mode="json", exclude_none=True)

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy. A nested table is merged key by key, unless its `name` changes."""
        return self.from_dict(merge_tables(self.to_dict(), changes))


def expand_to_list(value: Any) -> Any:
    """Expand the shorthand `"x"` to `["x"]`."""
    return [value] if isinstance(value, str) else value


def expand_to_table(value: Any) -> Any:
    """Expand the shorthand `"x"` to `{"name": "x"}`."""
    return {"name": value} if isinstance(value, str) else value


type Names = Annotated[tuple[str, ...], BeforeValidator(expand_to_list)]


def merge_tables(table: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `changes` into a copy of `table`, recursively. A nested table whose `name` changes is replaced."""
    merged = dict(table)
    for key, new in changes.items():
        is_nested = isinstance(table.get(key), Mapping) and isinstance(new, Mapping)
        should_merge = is_nested and new.get("name") in (None, table[key].get("name"))
        merged[key] = merge_tables(table[key], new) if should_merge else new
    return merged


def parse_setting(line: str) -> dict[str, Any]:
    try:
        return tomllib.loads(line)
    except tomllib.TOMLDecodeError as error:
        raise BigbatchError(f"--set {line!r} is not a line of TOML: {error}. Write it as in the file.") from None


def convert_validation_error(error: ValidationError) -> BigbatchError:
    return BigbatchError("\n".join(dict.fromkeys(_format_error_detail(detail) for detail in error.errors())))


def _format_error_detail(detail: ErrorDetails) -> str:
    # pydantic adds union tags, such as "int" or "adam", to the location. They are not keys that the user wrote.
    path = [part for part in detail["loc"] if part not in ("int", "float")]
    key = ".".join(str(part) for parent, part in pairwise(["", *path]) if parent not in ("optimizer", "schedule"))
    context = detail.get("ctx", {})
    match detail["type"]:
        case "missing":
            return f"{key} is missing. Add it."
        case "union_tag_not_found" if hasattr(detail["input"], "param_groups"):
            return f"{key} takes a table of settings. To read them from a torch optimizer, use Recipe.from_optimizer."
        case "union_tag_not_found":
            return f'{key} needs a name, as in {{ name = "..." }}.'
        case "union_tag_invalid":
            names = context["expected_tags"].replace("'", "").split(", ")
            return f"{key}: {make_unknown_name_error('name', context['tag'], names)}"
        case "value_error":
            return f"{key}: {context['error']}" if key else str(context["error"])
        case _:
            return f"{key} = {detail['input']!r}: {detail['msg'].replace('Input should', 'it should')}."
