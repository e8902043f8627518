"""The schemas of a run file and its `[task]` table."""

from typing import Any, Self

from pydantic import field_validator, model_validator

from bigbatch.core.recipe import Recipe
from bigbatch.core.spec import Spec, expand_to_list
from bigbatch.data.spec import DataSpec
from bigbatch.zoo.networks import parse_network_spec

_FACTORY_KEYS = {"factory", "name", "score", "higher_is_better", "search_path", "train_size", "test_size", "data_seed"}


class TaskSpec(DataSpec):
    """A serializable description of a Task: the `[task]` table of a run file.

    Example:
        >>> TaskSpec(model="f1", data="mnist", model_args={"width": 0.25}, train_size=2000).model
        'f1'
    """

    model: str | None = None
    model_args: dict[str, Any] = {}  # noqa: RUF012  (pydantic copies defaults)
    factory: str | None = None
    criterion: str | None = None
    loss: str | None = None
    metrics: dict[str, str] = {}  # noqa: RUF012
    score: str | None = None
    higher_is_better: bool | None = None
    name: str | None = None
    search_path: tuple[str, ...] = ()

    @field_validator("metrics", mode="before")
    @classmethod
    def _normalize_metrics(cls, value: Any) -> Any:
        """Convert a list of metrics to a mapping keyed by function name."""
        value = expand_to_list(value)
        return {str(name).rpartition(":")[2]: name for name in value} if isinstance(value, list | tuple) else value

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        if self.factory is not None:
            if keys := sorted(self.model_dump(exclude_defaults=True).keys() - _FACTORY_KEYS):
                raise ValueError(f"factory returns the whole Task, so {', '.join(keys)} would be ignored. Remove it.")
        elif self.model is None or self.data is None:
            key, example = ("model", "mlp") if self.model is None else ("data", "mnist")
            missing = f'{key} is missing. Add it, as in {key} = "{example}"'
            raise ValueError(f'{missing}, or name a function that returns a Task: factory = "module:function".')
        elif ":" not in self.model:
            parse_network_spec(self.model, self.model_args)
        if self.criterion is not None and self.loss is not None:
            raise ValueError("set criterion or loss, not both.")
        return self

    @property
    def is_binary(self) -> bool:
        return "bce" in (self.criterion, self.loss)

    def dump_non_defaults(self) -> dict[str, Any]:
        """Return the non-default keys as JSON-compatible values."""
        return self.model_dump(mode="json", exclude_defaults=True)


class RunFile(Spec):
    task: TaskSpec
    recipe: Recipe
