"""The public entry points for a single run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from bigbatch.core.errors import BigbatchError
from bigbatch.core.recipe import Recipe
from bigbatch.core.task import Task
from bigbatch.runtime.device import resolve_device
from bigbatch.runtime.tuning import Speed
from bigbatch.training.job import Job, Run
from bigbatch.training.loop import State, TrainingLoop
from bigbatch.training.prepared_task import PreparedTask
from bigbatch.training.run_store import RunStore, run_job


def train(
    task: Task,
    recipe: Recipe,
    *,
    seed: int = 0,
    out: str | Path | None = None,
    device: str | torch.device | None = None,
    fresh: bool = False,
    init: Mapping[str, Tensor] | None = None,
    snapshots: Sequence[float] = (),
    speed: Speed | None = None,
    tensorboard: bool = False,
) -> Run:
    """Train and evaluate one model. Divergence sets `run.diverged` and does not raise.

    Args:
        out: The store's directory. A finished run in it is reused, and an interrupted one resumes.
            Without it, nothing is written.
        fresh: Retrain even if the store holds this run.
        init: A state dict that replaces the factory's initial weights.
        snapshots: Fractions of the run at which to save the weights, for `run.snapshot`.
        speed: Overrides for automatically selected settings, such as the micro-batch size.
        tensorboard: Also write TensorBoard logs in the run directory.

    Example:
        >>> x = torch.randn(200, 4)
        >>> task = Task(model=lambda: torch.nn.Linear(4, 2), train=(x, (x[:, 0] > 0).long()))
        >>> run = train(task, Recipe(batch_size=20, epochs=5, optimizer={"name": "sgd", "lr": 1.0}))
        >>> run.metrics["train_accuracy"] > 0.9
        True
    """
    if tensorboard and out is None:
        raise BigbatchError("tensorboard=True writes into the run directory. Pass out= as well.")
    job = Job(
        task,
        recipe,
        seed,
        init=None if init is None else lambda: init,
        snapshots=tuple(snapshots),
        speed=speed or Speed(),
        tensorboard=tensorboard,
    )
    run = run_job(job, _prepare_task(job, device), RunStore.open(out, fresh=fresh))
    _ = run.model  # build it before the caller can delete `out` or rebind a variable that the factory reads
    return run


def states(
    task: Task, recipe: Recipe, *, seed: int = 0, device: str | torch.device | None = None, speed: Speed | None = None
) -> Iterator[State]:
    """Run the training loop, yielding the state after each step. Nothing is evaluated or saved."""
    # The caller may modify the model between steps, which would invalidate a CUDA graph.
    job = Job(task, recipe, seed, speed=replace(speed or Speed(), capture=False))
    return TrainingLoop(job, _prepare_task(job, device)).run_steps()


def _prepare_task(job: Job, device: str | torch.device | None) -> PreparedTask:
    if not isinstance(job.task, Task) or not isinstance(job.recipe, Recipe):
        actual = f"{type(job.task).__name__} and {type(job.recipe).__name__}"
        raise BigbatchError(f"expected a Task and a Recipe; got {actual}. For a dict, use Recipe(**settings).")
    prepared = PreparedTask.from_task(job.task, resolve_device(device))
    prepared.validate_recipe(job.recipe)
    return prepared
