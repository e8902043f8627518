"""Estimates the runs and time that a study needs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from bigbatch.core.recipe import Recipe
from bigbatch.core.record import Record
from bigbatch.runtime import distributed
from bigbatch.runtime.device import describe_device
from bigbatch.study.file import MeasurementConfig
from bigbatch.study.loading import Study
from bigbatch.study.plan import PlannedRun, Variant
from bigbatch.study.results import ADVISER_VERSION, MeasuredRun, SkippedRuns, StoredAdvice, read_record
from bigbatch.study.summary import group_skipped_runs
from bigbatch.study.task_cache import TaskCache
from bigbatch.training import InsufficientMemoryError, Job, JobScheduler, time_steps

_MAX_CPU_BATCH_SIZE = 256  # time per example is constant above this, and one large step can take minutes
_TYPICAL_PASSES = {"sharpness": 25, "adaptive_sharpness": 25, "eigenvalues": 50, "trace": 40, "noise_scale": 3}
"""Typical costs, in gradient passes over the data. The actual cost depends on convergence."""


class PlannedArm(Record):
    """The times cover unfinished runs only. Fields that depend on the data are None if it is unavailable."""

    task: str
    arm: str
    settings: dict[str, Any]
    runs: int
    done: int
    recipe: Recipe | None = None
    training_seconds: float | None = None
    measuring_seconds: float | None = None


class Estimate(Record):
    title: str
    device: str
    seeds: tuple[int, ...]
    runs: int
    done: int
    seconds: float
    arms: tuple[PlannedArm, ...]
    not_run: tuple[SkippedRuns, ...]


def estimate_study(
    study: Study,
    *,
    out: str | Path,
    results: str | Path | None = None,
    data_dir: str | Path | None = None,
    device: str | torch.device | None = None,
    download: bool | None = None,
    fresh: bool = False,
) -> Estimate:
    """Time a few steps of each arm. Takes the options of `run_study`, and writes nothing."""
    tasks = TaskCache(JobScheduler(device=device), data_dir=data_dir, base_directory=study.directory)
    directory, seeds = study.get_result_directory(out, results), study.file.seed_list
    timing_cache: dict[object, float] = {}
    arms = []
    with distributed.disable_distributed():
        skip_reasons = tasks.validate_variants(study.variants, download=bool(download))
        for variant in study.variants:
            paths = [] if fresh else [directory / PlannedRun(variant, seed).filename for seed in seeds]
            done = [run for path in paths if (run := read_record(path, MeasuredRun)) and tasks.is_current(variant, run)]
            times = {}
            if variant not in skip_reasons:
                try:
                    trial_count = _count_trials(variant, seeds, None if fresh else directory)
                    times = _estimate_seconds(tasks, variant, len(seeds) - len(done), trial_count, timing_cache)
                except InsufficientMemoryError as error:
                    skip_reasons[variant] = str(error)
            names = {"task": variant.task, "arm": variant.arm, "settings": variant.settings}
            arms.append(PlannedArm.model_validate(names | times | {"runs": len(seeds), "done": len(done)}))
    return Estimate(
        title=study.file.title or study.name,
        device=describe_device(tasks.scheduler.device),
        seeds=tuple(seeds),
        runs=sum(arm.runs for arm in arms),
        done=sum(arm.done for arm in arms),
        seconds=sum((arm.training_seconds or 0) + (arm.measuring_seconds or 0) for arm in arms),
        arms=tuple(arms),
        not_run=group_skipped_runs(study.planned_runs, skip_reasons),
    )


def _count_trials(variant: Variant, seeds: Sequence[int], result_directory: Path | None) -> float:
    """Return the runs that `advise` trains in addition to the arm's own."""
    stored = result_directory and read_record(result_directory / variant.advice_filename, StoredAdvice)
    if not (advise := variant.config.advise) or (stored and stored.adviser_version == ADVISER_VERSION):
        return 0
    # A single trial is reused as the arm's run with seed 0, unless that run needs snapshots or a warm start.
    is_distinct = advise.trial_length or variant.snapshots or variant.warm_start or 0 not in seeds
    return 0 if advise.budget == 1 and not is_distinct else advise.budget


def _estimate_seconds(
    tasks: TaskCache, variant: Variant, run_count: int, trial_count: float, timing_cache: dict[object, float]
) -> dict[str, Any]:
    prepared_task, recipe = tasks.get_prepared_task(variant), tasks.build_recipe(variant)
    timed_recipe = recipe
    if prepared_task.device.type == "cpu" and recipe.batch_size > _MAX_CPU_BATCH_SIZE:
        group_size = min(recipe.batchnorm_group or _MAX_CPU_BATCH_SIZE, _MAX_CPU_BATCH_SIZE)
        timed_recipe = recipe.replace(batch_size=_MAX_CPU_BATCH_SIZE, batchnorm_group=group_size)
    methods = [(method.name, getattr(method, "partners", 1), getattr(method, "steps", 1)) for method in recipe.methods]
    key = variant.task_key, timed_recipe.batch_size, recipe.optimizer.name, recipe.precision, *methods
    if run_count and key not in timing_cache:
        timing = time_steps(Job(prepared_task.task, timed_recipe), prepared_task)
        timing_cache[key] = timing.run_seconds / prepared_task.count_total_examples(timed_recipe)
    seconds_per_example, example_count = timing_cache.get(key, 0.0), prepared_task.count_total_examples(recipe)
    options = variant.build_objective_options(lambda: tasks.get_data_size(variant))
    measured_examples = sum(
        _estimate_passes(config, variant.arm) * (options[label].sample or tasks.get_data_size(variant))
        for label, config in variant.measurements.items()
    )
    return {
        "recipe": recipe,
        "training_seconds": seconds_per_example * example_count * (run_count + trial_count if run_count else 0),
        "measuring_seconds": seconds_per_example * measured_examples * run_count,
    }


def _estimate_passes(config: MeasurementConfig, arm: str) -> float:
    request = config.request
    pass_count = request.to_dict()["points"] / 2 if config.is_path else _TYPICAL_PASSES.get(request.name, 0)
    return float(pass_count * max(1, len(config.get_fractions(arm))))
