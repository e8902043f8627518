"""A recipe: every setting that affects the result of a training run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, Self

import tomli_w
from pydantic import Field, ValidationError, field_validator, model_validator

from bigbatch.core.errors import BigbatchError
from bigbatch.core.methods import MethodSpec
from bigbatch.core.optimizers import Adam, Optimizer, ParameterGroup
from bigbatch.core.schedules import Constant, Schedule
from bigbatch.core.spec import Spec, convert_validation_error, expand_to_table

if TYPE_CHECKING:
    import torch

LENGTH_KEYS = ("epochs", "examples", "tokens", "steps")


class EarlyStopping(Spec):
    """Stop when `patience` consecutive epochs fail to lower the best training loss by the fraction `improvement`."""

    patience: int = Field(10, ge=1)
    improvement: float = Field(0.01, ge=0, lt=1)


class Recipe(Spec):
    """Training hyperparameters. Immutable and serializable; `replace` returns a modified copy.

    Attributes:
        batch_size: Examples per update, over all devices and accumulation steps.
        epochs: The length of the run. Set exactly one of `epochs`, `steps`, `examples` and `tokens`.
        steps: The length in optimizer steps at `batch_size`. An epoch's smaller last batch counts as a step.
        optimizer: `sgd`, `adam`, `adamw`, `rmsprop`, `lars`, `lamb`, `muon` or `spectral_muon`, with its options.
        schedule: `constant`, `step`, `linear` or `cosine`, each with an optional `warmup`.
        methods: Augmentation, mixing, regularization and batch size growth.
        groups: Parameter groups with their own learning rate or weight decay.
        decay_norms_and_biases: If False, parameters with fewer than two dimensions get no weight decay.
        batchnorm_group: Examples per BatchNorm group (ghost BatchNorm). The whole batch by default.
        precision: `bfloat16` and `float16` use autocast, and `float16` also loss scaling. `auto` is `float32`, except
            that a built-in model on built-in data uses bfloat16 if the hardware supports it.
        stop: Stop early when the training loss stops improving.
        update_batchnorm: If True, re-estimate BatchNorm's running statistics at the final weights. In a run with few
            steps, the moving averages lag behind the weights.
        drop_last: If True, skip each epoch's incomplete last batch. By default, the training DataLoader's setting.

    Example:
        >>> recipe = Recipe(batch_size=128, epochs=30, optimizer={"name": "sgd", "lr": 0.1, "momentum": 0.9})
        >>> recipe.replace(optimizer={"lr": 0.2}).optimizer.momentum
        0.9
    """

    batch_size: int = Field(ge=1)
    epochs: int | float | None = Field(None, gt=0)
    examples: int | None = Field(None, ge=1)
    tokens: int | None = Field(None, ge=1)
    optimizer: Optimizer = Adam()
    schedule: Schedule = Constant()
    methods: tuple[MethodSpec, ...] = ()
    groups: tuple[ParameterGroup, ...] = ()
    decay_norms_and_biases: bool = True
    batchnorm_group: int | None = Field(None, ge=2)
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    stop: EarlyStopping | None = None
    update_batchnorm: bool | None = None
    steps: int | None = Field(None, ge=1)
    drop_last: bool | None = None

    def __init__(self, /, **table: Any) -> None:
        try:
            super().__init__(**table)
        except ValidationError as error:
            raise convert_validation_error(error) from None

    @field_validator("optimizer", "schedule", mode="before")
    @classmethod
    def _expand_name(cls, value: Any) -> Any:
        return expand_to_table(value)

    @field_validator("methods", mode="before")
    @classmethod
    def _expand_names(cls, values: Any) -> Any:
        return [expand_to_table(value) for value in values] if isinstance(values, list | tuple) else values

    @field_validator("epochs", mode="wrap")
    @classmethod
    def _normalize_epochs(cls, value: Any, validate: Any) -> Any:
        """Convert 20.0 to 20, so that equal recipes serialize and hash identically."""
        epochs = validate(value)
        return int(epochs) if epochs is not None and epochs == int(epochs) else epochs

    @model_validator(mode="after")
    def _validate_length(self) -> Self:
        length_keys = [key for key in LENGTH_KEYS if getattr(self, key) is not None]
        if len(length_keys) != 1:
            description = " and ".join(length_keys) or "none"
            raise ValueError(f"set exactly one of epochs, steps, examples or tokens; found {description}.")
        return self

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy. Nested tables merge key by key, and a new length replaces the old one."""
        if any(changes.get(key) is not None for key in LENGTH_KEYS):
            changes = dict.fromkeys(LENGTH_KEYS) | changes
        return super().replace(**changes)

    def stretched(self, factor: float) -> Self:
        """Return a copy with the length multiplied by `factor`."""
        if self.epochs is not None:
            return self.replace(epochs=self.epochs * factor)
        key = next(key for key in LENGTH_KEYS if getattr(self, key))
        return self.replace(**{key: max(1, round(getattr(self, key) * factor))})

    def get_epoch_size(self, data_size: int) -> int:
        """Return the number of examples that an epoch trains on."""
        return (data_size - data_size % self.batch_size or data_size) if self.drop_last else data_size

    def total_examples(self, data_size: int | None = None, tokens_per_example: float | None = None) -> int:
        """Return the length of the run in examples. With `drop_last`, it is a whole number of batches."""
        epoch_size = data_size and self.get_epoch_size(data_size)
        if self.steps is not None:
            epoch_size = epoch_size or self.batch_size
            epoch_count, step_count = divmod(self.steps, -(-epoch_size // self.batch_size))
            return epoch_count * epoch_size + step_count * self.batch_size
        if self.examples is not None:
            total: float = self.examples
        elif self.epochs is not None and epoch_size is not None:
            total = self.epochs * epoch_size
        elif self.tokens is not None and tokens_per_example is not None:
            total = self.tokens / tokens_per_example
        else:
            missing_argument = "data_size" if self.epochs is not None else "tokens_per_example"
            raise BigbatchError(f"{missing_argument} is required to convert the recipe's length to examples; got None.")
        unit = self.batch_size if self.drop_last else 1
        return max(1, round(total / unit)) * unit

    def count_steps(self, data_size: int | None = None) -> int | None:
        """Return about how many steps the run takes, or None if its length cannot be counted in examples."""
        is_countable = self.examples or (self.epochs and data_size)
        return -(-self.total_examples(data_size) // self.batch_size) if is_countable else self.steps

    def rescale_steps(self, batch_size: int, data_size: int | None = None) -> int | None:
        """Return the `steps` that train as many examples at `batch_size`, or None if the length is not in steps."""
        if self.steps is None:
            return None
        steps_per_example = 1 / batch_size
        if data_size and not self.drop_last:  # an epoch's smaller last batch counts as a step
            steps_per_example = -(-data_size // batch_size) / data_size
        return max(1, round(self.total_examples(data_size) * steps_per_example))

    def toml(self) -> str:
        """Format the recipe as the `[recipe]` table of a run file."""
        defaults = {key: field.default for key, field in type(self).model_fields.items()}
        lines = (
            f"{key} = {_format_inline_toml(value)}"
            for key, value in self.to_dict().items()
            if key in ("optimizer", "schedule") or getattr(self, key) != defaults[key]
        )
        return "\n".join(["[recipe]", *lines, ""])

    @classmethod
    def from_optimizer(
        cls,
        optimizer: torch.optim.Optimizer,
        model: torch.nn.Module | None = None,
        *,
        scheduler: torch.optim.lr_scheduler.LRScheduler | None = None,
        **settings: Any,
    ) -> Self:
        """Build a recipe from a torch optimizer. `settings` gives the other fields, such as `batch_size` and `epochs`.

        `model` supplies parameter names when the optimizer's groups differ in learning rate or weight decay.
        `scheduler` supplies the schedule.
        """
        from bigbatch.core.from_torch import read_optimizer

        return cls(**read_optimizer(optimizer, model, settings, scheduler))


def _format_inline_toml(value: Any) -> str:
    """Format `value` on one line. tomli-w spreads nested tables over many lines, which is harder to paste."""
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{key} = {_format_inline_toml(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_format_inline_toml, value)) + "]"
    return tomli_w.dumps({"value": value}).removeprefix("value = ").rstrip("\n")
