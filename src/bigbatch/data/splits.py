"""The return type of every reader, and seeded splitting and subsampling."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from textwrap import shorten
from typing import Any, Literal, Self

import torch
from torch import Tensor

from bigbatch.core.datasets import Data, StreamData, TensorData
from bigbatch.core.errors import BigbatchError
from bigbatch.core.seeding import make_generator

type Kind = Literal["classification", "multilabel", "regression", "language"]

TEST_FRACTION = 0.2
SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
    "dev": "validation",
    "eval": "validation",
    "evaluation": "validation",
    "test": "test",
    "testing": "test",
    "holdout": "test",
}


@dataclass(frozen=True, eq=False)
class Splits:
    """The splits of a dataset and their metadata.

    Attributes:
        kind: The prediction task, or None if the reader cannot infer it.
        classes: Class names by index; for text, the characters.
        features: For a table, the `(mean, scale)` that standardized each feature, by name and in order.
        units: For a table, the `(mean, scale)` that standardized the regression target.
        is_random_split: Whether the test rows of a table or of arrays were sampled at random.
        note: A one-line summary of the reader's decisions, for the user.
    """

    train: Data
    test: Data | None = None
    validation: Data | None = None
    kind: Kind | None = "classification"
    classes: tuple[str, ...] = ()
    features: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    units: tuple[float, float] | None = None
    is_random_split: bool = False
    note: str = ""

    @classmethod
    def from_mapping(cls, splits: Mapping[str, Data], **metadata: Any) -> Self:
        """Build from splits by name. Without a test split, the validation split is used as the test split."""
        if "test" not in splits:
            return cls(splits["train"], splits.get("validation"), **metadata)
        return cls(splits["train"], splits["test"], splits.get("validation"), **metadata)

    def subset(self, *, train_size: int | None = None, test_size: int | None = None, seed: int = 0) -> Self:
        """Subsample to the given sizes. `test_size` also limits validation. Subsets with the same `seed` are nested."""
        sizes = {"train": train_size, "test": test_size, "validation": test_size}
        changes: dict[str, Any] = {name: _subsample(getattr(self, name), size, seed) for name, size in sizes.items()}
        return replace(self, **changes)

    def rescale_to_match(self, reference: "Splits") -> Self:
        """Restandardize this table with the statistics of `reference`, as a model trained on `reference` expects."""
        for field_name in "features", "classes":
            actual, expected = getattr(self, field_name), getattr(reference, field_name)
            if list(actual) != list(expected):
                raise BigbatchError(
                    f"this table has the {field_name} {shorten(', '.join(actual), 200)}, but the model was trained on "
                    f"{shorten(', '.join(expected), 200)}. Make them match, or pass the table as test_data."
                )

        def rescale(values: Tensor, old_moments: Any, new_moments: Any) -> Tensor:
            source, target = (torch.tensor(moments, dtype=torch.float64) for moments in (old_moments, new_moments))
            return ((values * source[..., 1:] + source[..., :1] - target[..., :1]) / target[..., 1:]).float()

        changes: dict[str, Any] = {"features": reference.features, "units": reference.units}
        for name in "train", "test", "validation":
            if (data := getattr(self, name)) is not None:
                x, y = next(data.read(data.size))
                x = rescale(x.T, [*self.features.values()], [*reference.features.values()]).T.contiguous()
                changes[name] = TensorData((x, rescale(y, self.units, reference.units) if self.units else y))
        return replace(self, **changes)


def _subsample(data: Data | None, size: int | None, seed: int) -> Data | None:
    if data is None or size is None:
        return data
    if isinstance(data, StreamData):
        return TensorData(next(data.read(size, seed=seed), None))
    if size >= data.size:
        return data
    return data.select_subset(torch.randperm(data.size, generator=make_generator(seed, "subset"))[:size].sort().values)


def split_train_test(source: object, count: int, test_fraction: float, seed: int) -> dict[str, Tensor]:
    """Randomly partition `count` row indices into "train" and "test". `source` names the data in errors."""
    if count < 2:
        raise BigbatchError(f"{source} needs at least 2 examples for a train/test split; got {count}.")
    permutation = torch.randperm(count, generator=make_generator(seed, "test split"))
    test_count = min(count - 1, max(1, round(count * test_fraction)))
    return {"train": permutation[test_count:].sort().values, "test": permutation[:test_count].sort().values}


def describe_random_split(splits: Mapping[str, Data]) -> str:
    test_count, train_count = splits["test"].size, splits["train"].size
    return f" The test rows are {test_count:,} of its {test_count + train_count:,}, drawn at random."


def make_class_names(count: int) -> tuple[str, ...]:
    """Return the names "0", "1", ... for classes that have only indices."""
    return tuple(map(str, range(count)))
