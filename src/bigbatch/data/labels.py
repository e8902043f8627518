"""Infer whether labels are for classification or regression, and encode class labels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bigbatch.core.errors import BigbatchError
from bigbatch.data.splits import Kind

MAX_INFERRED_CLASSES = 20
MAX_CLASSES = 100_000


def infer_label_kind(labels: NDArray[Any], source: str) -> Kind:
    """Strings and a few distinct integers are classes; other numbers are regression targets. Raises if ambiguous."""
    if labels.dtype.kind not in "iuf":
        return "classification"
    if (labels != np.round(labels)).any():
        return "regression"
    values = np.unique(labels)
    if len(values) <= MAX_INFERRED_CLASSES and (2 * len(values) <= len(labels) or values[0] in (0, 1)):
        return "classification"
    if values[0] in (0, 1) and 2 * len(values) > values[-1]:
        raise BigbatchError(
            f"{source} has {len(values):,} distinct integers from {values[0]:g} to {values[-1]:g}, which could "
            'be classes or regression targets. Add kind = "classification" or kind = "regression".'
        )
    return "regression"


def encode_labels(labels: NDArray[Any], source: str) -> tuple[NDArray[np.int64], tuple[str, ...]]:
    """Return each label's index among the sorted classes, and the class names."""
    values, indices = np.unique(labels, return_inverse=True)
    check_class_count(len(values), source)
    names = (f"{value:.15g}" if isinstance(value, float) else str(value) for value in values.tolist())
    return indices.astype(np.int64).reshape(labels.shape), tuple(names)


def check_class_count(count: int, source: str) -> None:
    if not 2 <= count <= MAX_CLASSES:
        raise BigbatchError(
            f"{source} has {count:,} {'class' if count == 1 else 'classes'}; expected 2 to {MAX_CLASSES:,}. "
            'Check the labels, or add kind = "regression" if they are continuous.'
        )
