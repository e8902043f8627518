"""Convert a CSV or Parquet table with a label column to features and targets."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray

from bigbatch.core.datasets import TensorData
from bigbatch.core.errors import BigbatchError
from bigbatch.data import columns
from bigbatch.data.cells import Cells, read_cells
from bigbatch.data.checks import check_fits_in_memory
from bigbatch.data.labels import encode_labels, infer_label_kind
from bigbatch.data.splits import SPLIT_NAMES, TEST_FRACTION, Kind, Splits, describe_random_split, split_train_test

type Array = NDArray[Any]

MAX_CATEGORIES = 1000
_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|uuid)|index|idx|level_\d|#|(row|obs|observation|record|serial|s[lr]?)?[\W_]*"
    r"(id|index|idx|no|nr|num|number)?\.?|row[\W_]?names?)|.*[a-z](Id|ID)"
)


def read_table(
    path: Path,
    *,
    label: str | None = None,
    kind: Kind | None = None,
    test_data: str | None = None,
    test_share: float = TEST_FRACTION,
    data_seed: int = 0,
    ignore: Sequence[str] = (),
    categorical: Sequence[str] = (),
    standardize: bool = True,
    drop_missing: bool = False,
    decimal: str | None = None,
) -> Splits:
    """Standardize numeric columns and one-hot encode text columns, using statistics of the training rows."""
    table = read_cells(path, label)
    label, categoricals = table.label, {table.resolve_column(name) for name in categorical}
    split_column = _find_split_column(table, {*categoricals, *map(table.resolve_column, ignore)})
    excluded = {label, split_column, *map(table.resolve_column, ignore)}
    names = [name for name in table.columns if name not in excluded]
    id_columns = [name for name in names if _is_id_column(table, name, is_only_feature=len(names) == 1)]
    if not (names := [name for name in names if name not in id_columns]):
        raise BigbatchError(f"{path} has no feature columns besides the label {label!r}. Check `ignore`.")

    files = [table] if test_data is None else [table, read_cells(Path(test_data), label)]
    row_count = sum(len(cells.line_numbers) for cells in files)
    files = [_handle_missing_values(cells, [*names, label], categoricals, drop=drop_missing) for cells in files]
    dropped_count = row_count - sum(len(cells.line_numbers) for cells in files)
    inferred_names = [name for name in (*names, label) if name not in categoricals]
    column_units = {}
    for name in inferred_names:
        if name != label or kind == "regression":  # 3G and 4G are class names
            files, column_units[name] = columns.strip_unit(files, name)
    decimals = [decimal or columns.detect_decimal_mark(files[0], inferred_names)]
    for cells in files[1:]:
        default = decimals[0] if cells.delimiter == table.delimiter else None
        decimals.append(decimal or columns.detect_decimal_mark(cells, inferred_names, default))
    values = {name: _parse_column(files, name, decimals, categorical=name in categoricals) for name in (*names, label)}
    split_rows = _get_split_indices(files, split_column)
    if random_split := len(split_rows) == 1:
        indices = split_train_test(path, len(split_rows["train"]), test_share, data_seed)
        split_rows = {name: rows.numpy() for name, rows in indices.items()}

    source, targets = f"{path}: the label column {label!r}", values.pop(label)
    features, scaling = _encode_features(path, values, split_rows["train"], categoricals, standardize=standardize)
    classes: tuple[str, ...] = ()
    units = None
    if (kind := kind or infer_label_kind(targets, source)) == "classification":
        targets, classes = encode_labels(targets, source)
        if len(classes) > 10 and 2 * len(classes) > len(targets) and label not in categoricals:
            raise BigbatchError(f"{source} has {len(classes):,} classes in {len(targets):,} rows. Check `label`.")
        objective = f"{len(classes)} classes"
    elif targets.dtype == object:
        raise BigbatchError(f"{source} contains text, such as {targets[0]!r}. Regression requires numbers.")
    else:
        units = mean, scale = _compute_mean_and_scale(targets[split_rows["train"]], standardize)
        targets = ((targets - mean) / scale).astype(np.float32)
        objective = "regression"
        if standardize:
            objective += f"; the loss is in units of its standard deviation, {scale:.4g}"

    note = f"{path.name}: predicting {label!r} ({objective}) from {features.shape[1]} features"
    note += ", standardized." if standardize else ", not standardized."
    note += "".join(f" Ignored the ID column {name!r}." for name in id_columns)
    note += "".join(f" Read {name!r} as numbers in {unit}." for name, unit in column_units.items() if unit)
    note += f" Dropped {dropped_count:,} rows with missing values." if dropped_count else ""
    splits = {
        name: TensorData((torch.from_numpy(features[rows]), torch.from_numpy(targets[rows])))
        for name, rows in split_rows.items()
    }
    test_source = Path(test_data).name if test_data else f"the column {split_column!r}"
    note += describe_random_split(splits) if random_split else f" The test rows come from {test_source}."
    return Splits.from_mapping(
        splits, kind=kind, classes=classes, features=scaling, units=units, is_random_split=random_split, note=note
    )


def _is_id_column(cells: Cells, name: str, *, is_only_feature: bool) -> bool:
    """Whether the column is a row ID, which leaks the label in a sorted file."""
    column, labels = cells.columns[name], cells.columns[cells.label]
    if _ID_NAME.fullmatch(name):
        return len(column.unique()) == len(column) and not columns.match_values(column, r"^-?\d*[.,]\d*[1-9]").any()
    if is_only_feature or (start := column[0].as_py()) not in ("0", "1"):
        return False
    # Under any other name, row numbers could be a time step. They are dropped where they encode the class.
    is_row_number = column.equals(pa.array(np.arange(len(column)) + int(start)).cast(column.type))
    return bool(is_row_number and len(pc.run_end_encode(labels).values) == len(labels.unique()) <= len(labels) / 5)


def _find_split_column(cells: Cells, declared_columns: Collection[str]) -> str | None:
    """Find the column named `split`, or else one that holds only split names and is not in `declared_columns`."""
    for name in sorted(cells.columns, key=lambda name: name.lower() != "split"):
        column, is_named = cells.columns[name], name.lower() == "split"
        if name != cells.label and (
            is_named or (name not in declared_columns and column[0].as_py().lower() in SPLIT_NAMES)
        ):
            split_names = {SPLIT_NAMES.get(value.lower()) for value in column.unique().to_pylist()}
            if "train" in split_names and (is_named or (len(split_names) > 1 and all(split_names))):
                return name
    return None


def _handle_missing_values(cells: Cells, names: Sequence[str], categoricals: Collection[str], *, drop: bool) -> Cells:
    incomplete = np.zeros(len(cells.line_numbers), bool)
    for name in names:
        missing = columns.find_missing(cells, cells.resolve_column(name), categorical=name in categoricals)
        if missing.all() or (missing.any() and not drop):
            value = cells.columns[cells.resolve_column(name)][row := int(missing.argmax())].as_py()
            raise BigbatchError(
                f"{cells.format_location(row, name)}: the value is missing{f' ({value})' if value else ''}, as in "
                f"{missing.sum():,} of {len(missing):,} rows. Fill it in, list the column under ignore, "
                "or add drop_missing = true."
            )
        incomplete |= missing
    if incomplete.all():
        raise BigbatchError(f"every row of {cells.path} has a missing value. List the sparsest columns under ignore.")
    return cells.select_rows(~incomplete) if incomplete.any() else cells


def _parse_column(files: Sequence[Cells], name: str, decimals: Sequence[str], *, categorical: bool) -> Array:
    """Concatenate a column across `files`, as float64 if it is numeric and as objects otherwise."""
    arrays = []
    for cells, decimal in zip(files, decimals, strict=True):
        column = cells.resolve_column(name)
        numbers = None if categorical else columns.parse_numbers(cells, column, decimal)
        arrays.append(np.array(cells.columns[column].to_pylist(), dtype=object) if numbers is None else numbers)
    if arrays[0].dtype != arrays[-1].dtype:
        raise BigbatchError(
            f"column {name!r} is numeric in only one of {files[0].path} and {files[-1].path}. "
            "Correct it, or list it under categorical."
        )
    if arrays[0].dtype == object and not categorical:
        columns.check_spellings(files, name)
    return np.concatenate(arrays)


def _get_split_indices(files: Sequence[Cells], split_column: str | None) -> dict[str, Array]:
    table = files[0]
    splits = ["train"] * len(table.line_numbers)
    for row, value in enumerate(table.columns[split_column].to_pylist() if split_column else ()):
        if value.lower() not in SPLIT_NAMES:
            raise BigbatchError(
                f"{table.format_location(row, str(split_column))}: {value!r} is not train, validation or test."
            )
        splits[row] = SPLIT_NAMES[value.lower()]
    splits += ["test" for cells in files[1:] for _ in cells.line_numbers]
    if "train" not in splits:
        raise BigbatchError(f"{table.path} has no complete training rows. Fill in their missing values.")
    return {name: np.flatnonzero(np.array(splits) == name) for name in set(splits)}


def _compute_mean_and_scale(values: Array, standardize: bool) -> tuple[float, float]:
    if not standardize:
        return 0.0, 1.0
    return float(values.mean()), float(values.std()) if values.min() < values.max() else 1.0


def _encode_features(
    path: Path, values: dict[str, Array], train_rows: Array, categoricals: Collection[str], *, standardize: bool
) -> tuple[Array, dict[str, tuple[float, float]]]:
    """Return the feature matrix and the `(mean, scale)` of each feature by name."""
    vocabularies = {name: sorted(set(column[train_rows])) for name, column in values.items() if column.dtype == object}
    for name, vocabulary in vocabularies.items():
        limit = MAX_CATEGORIES if name in categoricals else min(MAX_CATEGORIES, max(10, len(train_rows) // 2))
        if len(vocabulary) > limit:
            raise BigbatchError(
                f"{path}: column {name!r} has {len(vocabulary):,} distinct values, such as {vocabulary[0]!r}, over the "
                f"limit of {limit:,} for {len(train_rows):,} training rows. List it under ignore, or make it numeric."
            )
    row_count = len(next(iter(values.values())))
    feature_count = len(values) - len(vocabularies) + sum(map(len, vocabularies.values()))
    check_fits_in_memory(path, 8 * row_count * feature_count)
    features, offset = np.zeros((row_count, feature_count), np.float32, order="F"), 0
    scaling: dict[str, tuple[float, float]] = {}
    for name, column in values.items():
        if name in vocabularies:
            category_indices = {value: offset + index for index, value in enumerate(vocabularies[name])}
            indices = np.array([category_indices.get(value, -1) for value in column])
            features[indices >= 0, indices[indices >= 0]] = 1  # unseen categories are all zeros
            scaling |= {f"{name}={value}": (0.0, 1.0) for value in category_indices}
            offset += len(category_indices)
        else:
            scaling[name] = mean, scale = _compute_mean_and_scale(column[train_rows], standardize)
            features[:, offset] = (column - mean) / scale
            offset += 1
    return np.ascontiguousarray(features), scaling
