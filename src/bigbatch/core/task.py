"""A task: the model, data and loss, independent of the training recipe."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import torch
from torch import nn

from bigbatch.core.data_wrapping import as_data
from bigbatch.core.datasets import Data, MapStyleData, StreamData
from bigbatch.core.errors import BigbatchError
from bigbatch.core.forward import unwrap_model
from bigbatch.core.seeding import CPU, make_generator, use_seed

VALIDATION_FRACTION = 0.1


@dataclass(frozen=True, eq=False)
class Task:
    """A model factory, data, a loss and metrics.

    Attributes:
        model: A function with no arguments that builds the model. It is called under the run's seed, and may return
            pretrained weights.
        train: `(x, y)` tensors or arrays, a mapping of them, a Dataset, a DataLoader or a list of batches.
        test: The data that runs are evaluated on. It is never used for selection.
        validation: The data that `advise` selects a recipe on. By default, a seeded 10% of `train`.
        criterion: `criterion(output, target)`. Cross-entropy by default.
        loss: An alternative to `criterion`: `loss(model, batch)`, which returns a mean or `(sum, count)`.
        metrics: Additional metrics, by name. With `criterion`, each is `metric(outputs, targets)` over a whole split.
            With `loss`, each is `metric(model, batch)` and returns a mean or `(sum, count)`.
        score: The metric that runs are ranked by. By default `accuracy` for a classifier, else `loss`.
        higher_is_better: Required when `score` is one of `metrics`. If it is set without `score`, the first of
            `metrics` is the score.
        name: A label for reports.
        origin: The `[task]` table that this was built from, so that a stored run can be measured later.
        auto_bfloat16: Whether `precision = "auto"` may select bfloat16. Set for built-in models on built-in data.

    Example:
        >>> x, y = torch.randn(100, 4), torch.randint(3, (100,))
        >>> task = Task(model=lambda: nn.Linear(4, 3), train=(x[:80], y[:80]), test=(x[80:], y[80:]))
    """

    model: Callable[[], nn.Module]
    train: Any = field(repr=False)
    test: Any = field(default=None, repr=False)
    _: KW_ONLY
    validation: Any = field(default=None, repr=False)
    criterion: Callable[..., Any] | None = None
    loss: Callable[..., Any] | None = None
    metrics: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    score: str | None = None
    higher_is_better: bool | None = None
    name: str = "task"
    origin: Mapping[str, Any] | None = field(default=None, repr=False)
    auto_bfloat16: bool = field(default=False, repr=False)
    splits: Mapping[str, Data] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if isinstance(self.model, nn.Module) or not callable(self.model):
            raise BigbatchError(
                "model must be a function that builds the model, so that each seed gets its own initialization. "
                "To start from existing weights, pass lambda: copy.deepcopy(model)."
            )
        if not isinstance(self.metrics, Mapping):
            raise BigbatchError(
                'metrics should map names to functions, as in metrics={"f1": f1}. Only a run file takes a list.'
            )
        if isinstance(self.criterion, nn.Module) and any(p.requires_grad for p in self.criterion.parameters()):
            raise BigbatchError(
                "criterion has trainable parameters, but only the model's are trained. Make it a submodule of the "
                "model and pass loss=fn, or freeze it with criterion.requires_grad_(False)."
            )
        raw_splits = {"train": self.train, "validation": self.validation, "test": self.test}
        splits = {
            name: as_data(data, f"the {name} split")
            for name, data in raw_splits.items()
            if data is not None or name == "train"
        }
        object.__setattr__(self, "splits", splits)

    def build(self, seed: int, device: torch.device = CPU) -> nn.Module:
        """Build a new model, with the global RNGs of the CPU and of `device` seeded by `seed`."""
        with use_seed(seed, device):
            model = self.model()
        if not isinstance(model, nn.Module):
            raise BigbatchError(f"the model factory returned a {type(model).__name__}. Return an nn.Module.")
        return unwrap_model(model)

    def for_search(self) -> Task:
        """Return a copy whose test split is the validation data. The real test split is removed."""
        if self.validation is not None:
            return replace(self, test=self.validation, validation=None, origin=None)
        train = self.splits["train"]
        if isinstance(train, StreamData) or train.size < 2:
            raise BigbatchError(
                "cannot hold out a validation split from a stream or a single example. Pass Task(validation=...)."
            )
        # A sampler may repeat an example, which must not be in both splits.
        is_sampled = isinstance(train, MapStyleData) and train.ordering.sampler is not None
        keys = train.indices.unique(return_inverse=True)[1] if is_sampled else torch.arange(train.size)  # type: ignore[attr-defined]
        order = torch.randperm(int(keys.max()) + 1, generator=make_generator("validation"))
        is_validation = torch.isin(keys, order[: max(1, round(len(order) * VALIDATION_FRACTION))])
        train_indices, validation_indices = (mask.nonzero()[:, 0] for mask in (~is_validation, is_validation))
        return replace(
            self, train=train.select_subset(train_indices), test=train.select_subset(validation_indices), origin=None
        )
