"""Parse a column of strings as numbers or categories."""

import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from bigbatch.core.errors import BigbatchError
from bigbatch.data.cells import Cells

MISSING_MARKERS = (*pyarrow.csv.ConvertOptions().null_values, "<NA>", "NaT", "\\N", "?", "#DIV/0!", "#VALUE!", "#NUM!")
_DASH = r"^(\p{Pd}+|\.)$"
_MISSING_NUMBER = r"(?i)^(n[./]?a\.?|nan|null|none|nil|missing|unknown)$"  # valid categories in a text column
_MINUS = "\u2212"
_GROUP_SEPARATOR = "[ \u00a0\u202f'\u2019]"
_AMBIGUOUS_NUMBER = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
_DIGITS = rf"[.,]?\d(?:(?:[.,]|{_GROUP_SEPARATOR})?\d)*"
_QUANTITY = (
    rf"^(?P<sign>[+{_MINUS}-]?)(?P<currency>(?:[A-Z]{{0,2}}\p{{Sc}})?)\pZ*(?P<number>[+{_MINUS}-]?{_DIGITS})"
    r"\pZ*(?P<unit>(?:[\pL\p{Sc}%°]\D{0,15}|\D{0,5}(?:m|ft|in)[23])?)$"
)
# Numbers with a symbol, or fractions with a word, which are never category names.
_NUMBER_WITH_SYMBOL = r"^[^\pL\d<>]{0,3}\d[\d.,' \x{a0}\x{202f}]*[^\pL\d+]{0,3}$|^(\pL{3} ?)?[\d.,]*\d[.,]\d+ ?\pL*$"
_NUMBER_WITH_WORD = rf"{_QUANTITY}|^\pL{{1,3}}\.?\pZ-?{_DIGITS}$"
_MAX_NUMBERED_CATEGORIES = 10  # such as 1st, 2nd and 3rd


def match_values(column: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return np.asarray(pc.match_substring_regex(column, pattern))


def _make_number_pattern(decimal: str) -> str:
    """Return the regex for a number with the decimal mark `decimal` and optional thousands separators."""
    point, group = (r"\.", ",") if decimal == "." else (",", r"\.")
    integer = rf"(\d+|[1-9]\d{{0,2}}(({group}|{_GROUP_SEPARATOR})\d{{3}})+)"
    return rf"^[+{_MINUS}-]?({integer}({point}\d*)?|{point}\d+)([eE][+-]?\d+)?$"


def strip_unit(files: Sequence[Cells], name: str) -> tuple[list[Cells], str]:
    """Remove a unit or currency that every value of the column has in every file. Returns the files and the unit."""
    stripped, units = [], set()
    for cells in files:
        column = cells.columns[column_name := cells.resolve_column(name)]
        if (
            not match_values(column[:1], r"[^\d.,+-]").any()
            or (parts := pc.extract_regex(column, _QUANTITY)).null_count
        ):
            return list(files), ""
        sign, currency, number, unit = parts.flatten()
        separator = pa.scalar("", column.type)
        units.update(pc.binary_join_element_wise(currency, unit, separator).unique().to_pylist())
        numbers = pc.binary_join_element_wise(sign, number, separator)
        stripped.append(replace(cells, columns=cells.columns | {column_name: numbers}))
    return (stripped, units.pop()) if len(units) == 1 else (list(files), "")


def detect_decimal_mark(cells: Cells, names: Sequence[str], default: str | None = None) -> str:
    """Infer the decimal mark from the columns `names`, or else return `default`. Raises if it is ambiguous."""
    votes, ambiguous_columns = {".": 0, ",": 0}, {}
    for name in map(cells.resolve_column, names):
        if name in cells.typed_columns:
            continue
        column = cells.columns[name]
        is_ambiguous = match_values(column, _AMBIGUOUS_NUMBER)
        has_point, has_comma = (match_values(column, _make_number_pattern(mark)) for mark in ".,")
        votes["."] += int((has_point & ~has_comma).sum())
        votes[","] += int((has_comma & ~has_point).sum())
        if is_ambiguous.any() and (has_point & has_comma).all():
            ambiguous_columns[name] = int(is_ambiguous.argmax())
    decimal = max(votes, key=votes.__getitem__) if any(votes.values()) else default
    for name, row in ambiguous_columns.items():
        value = cells.columns[name][row].as_py()
        mark = decimal or ("." if cells.delimiter == "," and "." in value else None)
        # Beside 950, the value 1.050 suggests a thousands separator, whatever the other columns use.
        if mark is None or (mark in value and match_values(cells.columns[name], r"^[+-]?[1-9]\d{1,2}$").any()):
            raise BigbatchError(
                f"{cells.format_location(row, name)}: {value!r} could have a decimal mark or a thousands separator. "
                'Add decimal = "," or decimal = ".".'
            )
    return decimal or "."


def find_missing(cells: Cells, name: str, *, categorical: bool) -> NDArray[np.bool_]:
    """Return a mask of missing values. In a `categorical` column only "" is missing, and NA is a category."""
    column = cells.columns[name]
    missing = np.asarray(pc.is_in(column, pa.array([""] if categorical else MISSING_MARKERS, column.type)))
    if categorical:
        return missing
    if (is_dash := match_values(column, _DASH)).any() and not match_values(column, r"^\++$").any():
        missing = missing | is_dash
    is_word = match_values(column, _MISSING_NUMBER)
    if is_word.any() and (others := column.filter(~(missing | is_word))) and match_values(others, _QUANTITY).all():
        return missing | is_word
    return missing


def parse_numbers(cells: Cells, name: str, decimal: str) -> NDArray[np.float64] | None:
    """Parse the column as float64, or return None if it is text. Raises if it is mostly but not all numeric."""
    column, values = cells.columns[name], None
    if (decimal := "." if name in cells.typed_columns else decimal) == ".":
        with suppress(pa.ArrowInvalid):
            values = np.asarray(column.cast(pa.float64()))
    if values is None:
        is_number = match_values(column, _make_number_pattern(decimal))
        if not is_number.all():
            if _is_text(column):
                return None
            expected = f"a plain number with the decimal mark {decimal!r}"
            raise _make_parse_error(cells, name, int(is_number.argmin()), expected)
        column = pc.replace_substring_regex(column, f"{_GROUP_SEPARATOR}|[{',' if decimal == '.' else '.'}]", "")
        column = pc.replace_substring(pc.replace_substring(column, decimal, "."), _MINUS, "-")
        values = np.asarray(column.cast(pa.float64()))
    if not (is_finite := np.abs(values) <= np.finfo(np.float32).max).all():
        raise _make_parse_error(cells, name, int(is_finite.argmin()), "a finite float32 value")
    return values


def _is_text(column: pa.Array) -> bool:
    """Whether numbers, with or without units, are a minority of both the rows and the distinct values."""
    values, counts = column.value_counts().flatten()
    patterns = [*map(_make_number_pattern, ".,"), _NUMBER_WITH_SYMBOL]
    patterns += [_NUMBER_WITH_WORD] if len(values) > _MAX_NUMBERED_CATEGORIES else []
    is_number = match_values(values, "|".join(patterns))
    return bool(max(is_number.mean(), np.average(is_number, weights=np.asarray(counts))) < 0.5)


def _make_parse_error(cells: Cells, name: str, row: int, expected: str) -> BigbatchError:
    return BigbatchError(
        f"{cells.format_location(row, name)}: {cells.columns[name][row].as_py()!r} is not {expected}. "
        "Correct it, or list the column under categorical or ignore."
    )


def check_spellings(files: Sequence[Cells], name: str) -> None:
    """Raise if two values of a text column differ only in case, spacing, character width or a final period."""
    spellings: dict[str, str] = {}
    for cells in files:
        column = cells.columns[cells.resolve_column(name)]
        for value in column.unique().to_pylist():
            key = " ".join(unicodedata.normalize("NFKC", value).casefold().removesuffix(".").split())
            if len(value) > 1 and (first := spellings.setdefault(key, value)) != value:
                location = cells.format_location(column.index(value).as_py(), name)
                raise BigbatchError(
                    f"{location}: {value!r} differs from {first!r} only in case, spacing or punctuation. "
                    "Use one spelling, or list the column under categorical to keep them distinct."
                )
