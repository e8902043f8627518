"""Measurement of trained models. The command line and studies share one cache, in the run's directory."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import nn

from bigbatch.core.datasets import StreamData, TensorData
from bigbatch.core.record import Record
from bigbatch.measure import AdamState, Objective, ObjectiveOptions
from bigbatch.measure.comparison import MeasurementTarget
from bigbatch.runtime import distributed
from bigbatch.store import RunDirectory
from bigbatch.store.identity import compute_digest
from bigbatch.training.evaluation import evaluate_split
from bigbatch.training.job import Run
from bigbatch.training.prepared_task import PreparedTask


def measure_run(
    run: Run, setup: ObjectiveOptions, *, snapshot: float | None = None, name: str = ""
) -> MeasurementTarget:
    """Return a target that measures the run's final model, or its snapshot at that fraction of the run.

    Each request is computed on demand, and cached if the run has a directory and its data can be hashed.
    """
    target = measure_model(_load_model(run, snapshot), run.prepared_task, setup, name=name)
    target.input_loaders = {"initial": run.initial_model}
    adam: Any = run.recipe.optimizer
    if adam.has_adam_preconditioner:
        target.input_loaders["adam"] = lambda: AdamState(run.second_moments(), adam.lr, adam.betas[0], adam.eps)
    if run.diverged and snapshot is None:
        target.compute_metrics = lambda: {"train_loss": math.nan}
    if isinstance(run.storage, RunDirectory) and run.prepared_task.identity[1]:
        target.result_cache = partial(_load_or_compute, run.storage, target)
    return target


def measure_model(
    model: nn.Module, prepared_task: PreparedTask, setup: ObjectiveOptions, *, name: str = ""
) -> MeasurementTarget:
    """Return a target that measures `model` on the task, without a cache."""

    def compute_metrics() -> dict[str, float]:
        split_metrics = [evaluate_split(prepared_task, model, split) for split in prepared_task.splits]
        return {metric: value for metrics in split_metrics for metric, value in metrics.items()}

    train, loss, device = prepared_task.splits["train"], prepared_task.loss, prepared_task.device
    return MeasurementTarget(
        name,
        model,
        lambda setup: setup.build_objective(model, train, loss=loss, device=device),
        setup,
        prepared_task.splits.get("test"),
        compute_metrics=compute_metrics,
        identity=compute_digest(prepared_task.identity[0], model),
    )


def build_objective(run: Run, *, snapshot: float | None = None, sample: int | None = None) -> Objective:
    """Build the training loss of the run's final model or of a snapshot, on `sample` examples if that is set."""
    data = run.prepared_task.splits["train"]
    if sample is not None and isinstance(data, StreamData):  # a stream may be infinite
        data = TensorData(next(data.read(sample)))
    return Objective(_load_model(run, snapshot), data, loss=run.prepared_task.loss, sample=sample)


def _load_model(run: Run, snapshot: float | None) -> nn.Module:
    return run.model if snapshot is None else run.snapshot(snapshot)


def _load_or_compute(
    directory: RunDirectory,
    target: MeasurementTarget,
    key: Mapping[str, Any],
    record: type[Record],
    compute: Callable[[], Record],
) -> Record:
    # The identity hashes the data, loss, code and weights. The metrics detect changes in state that it cannot hash.
    scores = {metric: f"{value:.6g}" for metric, value in target.metrics.items()}
    return directory.load_or_compute_measurement(
        {**key, "of": target.identity, "scores": scores}, record, compute, save=distributed.is_group_leader()
    )
