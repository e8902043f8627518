"""The JSON records in a run directory. Field names are stored keys: renaming one changes the format."""

from typing import Any, Literal

from bigbatch.core.recipe import Recipe
from bigbatch.core.record import Record
from bigbatch.runtime.tuning import ExecutionConfig


class RunHeader(Record):
    """`run.json`, written before the first step."""

    task: str
    origin: dict[str, Any] | None
    """The `[task]` table, if the run came from a file."""
    recipe: Recipe
    seed: int
    behaviour: tuple[float, ...]
    """The initial model's numerical fingerprint. See `store.identity`."""
    attempt: str
    """The session ID of the command that last trained this run."""
    points: int
    brief: bool = False
    """Whether evaluation was minimal. See `Job`."""
    snapshots: tuple[float, ...]
    choices: ExecutionConfig
    device: str
    ranks: int
    versions: dict[str, str]


class CurvePoint(Record):
    """One point of the learning curves."""

    step: int
    examples: int
    epoch: float | None
    batch_size: int
    lr: float
    loss: float
    """The mean loss of the training batches since the previous point."""
    metrics: dict[str, float]
    """The same keys as `Result.metrics`. A large split is evaluated on a fixed sample."""


class Result(Record):
    """`result.json`, written last."""

    status: Literal["finished", "diverged", "abandoned"]
    metrics: dict[str, float]
    """Such as `test_accuracy` and `train_loss`. NaN if the run diverged."""
    score: str
    """The key in `metrics` by which runs are ranked."""
    higher_is_better: bool
    initial_metrics: dict[str, float]
    """Metrics before the first step, on the same samples as the learning curves."""
    history: tuple[CurvePoint, ...]
    steps: int
    examples: int
    work: float
    """The number of per-example gradient evaluations. It exceeds `examples` under methods such as SAM."""
    seconds: float
    weight_norm: float
    recipe: Recipe
    seed: int
