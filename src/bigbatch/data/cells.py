"""CSV and Parquet cells as strings, with line numbers for error messages."""

import csv
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
from numpy.typing import NDArray

from bigbatch.core.errors import BigbatchError, make_unknown_name_error
from bigbatch.data.checks import check_fits_in_memory, wrap_read_errors

DEFAULT_LABEL_COLUMNS = ("label", "labels", "target", "class", "y")
_DELIMITERS = ",;\t|"
_MAX_PREAMBLE_LINES = 20
_ROW_NAME_SAMPLE_ROWS = 1000
_BLOCK_CELLS = 1 << 20
# The names that pandas and readr give to a saved index.
_SAVED_INDEX_NAME = re.compile(r"|Unnamed: 0(\.\d+)*|__index_level_\d+__|\.\.\.1")


@dataclass(frozen=True)
class Cells:
    """Columns of stripped strings. A missing value is the empty string."""

    path: Path
    columns: dict[str, pa.Array]
    label: str
    line_numbers: NDArray[Any]
    delimiter: str | None
    """None for Parquet, where `line_numbers` holds row numbers."""
    typed_columns: frozenset[str]
    """Parquet's floating-point and decimal columns, whose decimal mark is always a point."""

    def format_location(self, row: int, name: str) -> str:
        return f"{self.path}, {'line' if self.delimiter else 'row'} {self.line_numbers[row]}, column {name!r}"

    def resolve_column(self, name: str) -> str:
        """Return the column name that matches `name`, ignoring case."""
        if (column_name := _match_column(name, self.columns)) is None:
            raise BigbatchError(f"{self.path}: {make_unknown_name_error('column', name, islice(self.columns, 100))}")
        return column_name

    def select_rows(self, mask: NDArray[np.bool_]) -> Self:
        columns = {name: column.filter(mask) for name, column in self.columns.items()}
        return replace(self, columns=columns, line_numbers=self.line_numbers[mask])


def _match_column(name: str, names: Collection[str]) -> str | None:
    if name in names:
        return name
    normalized = unicodedata.normalize("NFC", name).strip().casefold()
    return next((column for column in names if unicodedata.normalize("NFC", column).casefold() == normalized), None)


def _find_label_column(names: Sequence[str], label: str | None) -> str | None:
    candidates = [label] if label else DEFAULT_LABEL_COLUMNS
    matches = [name for candidate in candidates if (name := _match_column(candidate, names))]
    return matches[0] if len(matches) == 1 else None


def _make_missing_label_error(path: Path, names: Sequence[str], label: str | None) -> BigbatchError:
    if not any(names):
        return BigbatchError(f"{path} is empty. Expected a header row, then one row per example.")
    if label:
        return BigbatchError(
            f"{path}: {make_unknown_name_error('label column', label, names[:100])} The first row must be a header."
        )
    return BigbatchError(f'{path}: add label = "NAME" to select the target column from: {", ".join(names[:100])}.')


def read_cells(path: Path, label: str | None) -> Cells:
    with wrap_read_errors(path, "a table"):
        check_fits_in_memory(path, 2 * path.stat().st_size)
        read_file = _read_parquet if path.suffix.lower() in (".parquet", ".pq") else _read_csv
        names, arrays, line_numbers, delimiter = read_file(path, label)
        typed_columns = frozenset(name for name, array in zip(names, arrays, strict=True) if _is_numeric(array.type))
        arrays = [array.cast(pa.large_string()).fill_null("") for array in arrays]
        arrays = [pc.utf8_normalize(pc.utf8_trim_whitespace(array), "NFC") for array in arrays]
    if not len(line_numbers):
        raise BigbatchError(f"{path} has no rows after the header. Expected one row per example.")
    columns = {}
    for index, (name, array) in enumerate(zip(names, arrays, strict=True)):
        if name in columns:
            raise BigbatchError(f"{path} has two columns named {name!r}. Rename or remove one.")
        if not _SAVED_INDEX_NAME.fullmatch(name):
            columns[name] = array
        elif not name and index and pc.any(pc.not_equal(array, "")).as_py():
            raise BigbatchError(f"{path}: column {index + 1} has values but no name. Name it, or remove it.")
    if (label_column := _find_label_column(list(columns), label)) is None:
        raise _make_missing_label_error(path, names, label)
    return Cells(path, columns, label_column, line_numbers, delimiter, typed_columns)


def _is_numeric(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_floating(data_type) or pa.types.is_decimal(data_type))


def _read_parquet(path: Path, label: str | None) -> tuple[list[str], list[pa.Array], NDArray[Any], None]:
    with pyarrow.parquet.ParquetFile(path) as file:
        check_fits_in_memory(path, 32 * file.metadata.num_rows * file.metadata.num_columns)
        table = file.read()
    for column in table.schema:
        if pa.types.is_nested(column.type):
            raise BigbatchError(f"{path}: column {column.name!r} has nested type {column.type}. Flatten it.")
    arrays = [column.combine_chunks() for column in table.columns]
    return [name.strip() for name in table.column_names], arrays, np.arange(1, len(table) + 1), None


def _read_csv(path: Path, label: str | None) -> tuple[list[str], list[pa.Array], NDArray[Any], str]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        delimiter, header_index = _find_header(path, list(islice(file, _MAX_PREAMBLE_LINES)), label)
        file.seek(0)
        rows = _iter_rows(path, islice(file, header_index, None), delimiter, header_index)
        names = [name.strip() for name in next(rows)[1]]
        first_rows = list(islice(rows, _ROW_NAME_SAMPLE_ROWS))
        if _has_row_names([row for _, row in first_rows], len(names), delimiter):
            names.insert(0, "")
        rows = chain(first_rows, rows)
        blocks: list[list[pa.Array]] = [[] for _ in names]
        line_numbers: list[int] = []
        # Convert in blocks: one Python string per cell would take ten times the file size.
        while block := list(islice(rows, 1 + _BLOCK_CELLS // len(names))):
            line_numbers += [line for line, _ in block]
            aligned = (row if len(row) == len(names) else _align_row(path, line, row, names) for line, row in block)
            for column, values in zip(blocks, zip(*aligned, strict=True), strict=True):
                column.append(pa.array(values, pa.large_string()))
    arrays = [pa.chunked_array(column, pa.large_string()).combine_chunks() for column in blocks]
    return names, arrays, np.array(line_numbers), delimiter


def _has_row_names(rows: list[list[str]], header_width: int, delimiter: str) -> bool:
    """Whether each row starts with a unique name that has no header cell, as R's `write.table` writes it."""
    if len(rows) < 2 or any(len(row) != header_width + 1 or not row[-1].strip() for row in rows):
        return False
    row_names = [row[0] for row in rows]
    if delimiter == ",":  # an unquoted decimal comma also adds one cell to each row
        return row_names == [str(index + 1) for index in range(len(rows))]
    return len(set(row_names)) == len(rows)


def _find_header(path: Path, lines: list[str], label: str | None) -> tuple[str, int]:
    """Return the delimiter and the line index of the header: the first row that names the label column."""
    if any("\0" in line for line in lines):
        raise BigbatchError(f"{path} contains null bytes, so it is not UTF-8 text. Save it as UTF-8.")
    widest_row: list[str] = []
    for index, line in enumerate(lines):
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) if delimiter in line else [line]
            # The header must be wider than any title above it, or a data value such as "y" could match.
            if len(names := [cell.strip() for cell in row if cell.strip()]) > len(widest_row):
                widest_row = names
                if len(names) > 1 and _find_label_column(names, label):
                    return delimiter, index
    if len(widest_row) == 1:
        raise BigbatchError(f"{path} has one column. Separate its columns with commas, semicolons, tabs or pipes.")
    raise _make_missing_label_error(path, widest_row, label)


def _iter_rows(path: Path, lines: Iterable[str], delimiter: str, line_offset: int) -> Iterator[tuple[int, list[str]]]:
    """Yield `(line_number, cells)` for every non-blank row."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = line_offset + 1
    try:
        for row in reader:
            if any(map(str.strip, row)):
                yield line_number, row
            line_number = line_offset + reader.line_num + 1
    except csv.Error as error:
        raise BigbatchError(f"{path}, line {line_number}: {error}. Check that row's quotation marks.") from None


def _align_row(path: Path, line_number: int, row: list[str], names: list[str]) -> list[str]:
    """Pad or truncate `row` to the header's width, provided that they differ only by trailing delimiters."""
    if any(map(str.strip, row[len(names) :])) or any(names[len(row) :]):
        raise BigbatchError(
            f"{path}, line {line_number} has {len(row)} cells, but the header has {len(names)}. "
            "Correct or remove the line, and quote values that contain the delimiter."
        )
    return (row + [""] * len(names))[: len(names)]
