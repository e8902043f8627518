"""Trains and measures the runs that a study's results directory lacks."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import batched, groupby
from pathlib import Path

import torch

from bigbatch import adviser
from bigbatch.core.errors import BigbatchError
from bigbatch.core.recipe import Recipe
from bigbatch.runtime import distributed
from bigbatch.runtime.progress import log_message
from bigbatch.store import RunDirectory
from bigbatch.study.loading import Study
from bigbatch.study.measurement import collect_measurements
from bigbatch.study.plan import PlannedRun, Variant, add_error_context
from bigbatch.study.results import ADVISER_VERSION, MeasuredRun, StoredAdvice, StudyResult, read_record, write_record
from bigbatch.study.summary import summarize_study
from bigbatch.study.task_cache import MAX_CACHED_TASKS, TaskCache
from bigbatch.training import InsufficientMemoryError, Job, JobScheduler, Run
from bigbatch.training.job import get_snapshot_name


def run_study(
    study: Study,
    *,
    out: str | Path,
    results: str | Path | None = None,
    data_dir: str | Path | None = None,
    device: str | torch.device | None = None,
    download: bool | None = None,
    fresh: bool = False,
    train: bool = True,
) -> StudyResult:
    """Train and measure every unfinished run. An arm that lacks data or memory is skipped, and listed in the result.

    Args:
        out: The store, which studies share.
        results: A directory with one small JSON file per finished run, and no weights. Copy it to another machine to
            resume there. Defaults to `results` in the report directory.
        download: Whether to download missing built-in data. By default a quick study does so only if it has no data.
        fresh: Ignore stored runs and measurements.
        train: If False, only report the files in `results`, without reading any data.
    """
    directory = study.get_result_directory(out, results)
    scheduler = JobScheduler(out=out, device=device, fresh=fresh)
    tasks = TaskCache(scheduler, data_dir=data_dir, base_directory=study.directory)
    if train:
        reasons = tasks.validate_variants(study.variants, download=not study.quick if download is None else download)
        if study.quick and download is None and len(reasons) == len(study.variants):
            reasons = tasks.validate_variants(study.variants, download=True)
        # All ranks must run the same trials, so a variant that one rank skips is skipped by all.
        gathered = distributed.all_gather_object([reasons.get(variant) for variant in study.variants])
        reasons = {study.variants[index]: reason for row in gathered for index, reason in enumerate(row) if reason}
    else:
        reasons = dict.fromkeys(study.variants, f"There is no result in {directory}.")
    runner = _StudyRunner(study, tasks, directory, Path(out), reasons, fresh)
    for _, variants in groupby(study.variants, key=lambda variant: variant.task):
        runner.run_variants(list(variants))
    if not runner.results:
        raise BigbatchError("\n".join(["the study has no run to show.", *dict.fromkeys(runner.skip_reasons.values())]))
    search_seconds = {variant: advice.seconds for variant in study.variants if (advice := runner.read_advice(variant))}
    return summarize_study(study, runner.results, runner.skip_reasons, search_seconds)


@dataclass
class _StudyRunner:
    study: Study
    tasks: TaskCache
    result_directory: Path
    out: Path
    skip_reasons: dict[Variant, str]
    fresh: bool
    results: dict[PlannedRun, MeasuredRun] = field(default_factory=dict)
    _advice: dict[Variant, StoredAdvice] = field(default_factory=dict)
    _run_directories: dict[PlannedRun, RunDirectory] = field(default_factory=dict)

    def run_variants(self, variants: Sequence[Variant]) -> None:
        """Complete the runs of one task's variants, stage by stage."""
        recipes = {}
        for variant in variants:
            if not self._should_skip(variant, variant.parent, variant.warm_start):
                with add_error_context(variant.label):
                    recipes[variant] = self.tasks.build_recipe(variant, self._get_advice)
        runs = [PlannedRun(variant, seed) for variant in variants for seed in self.study.file.seed_list]
        stored = distributed.broadcast_object(
            [self._load_result(run, recipes.get(run.variant)) for run in runs if distributed.is_group_leader()]
        )
        self.results |= {run: result for run, result in zip(runs, stored, strict=True) if result}
        # Result files hold no weights, so warm starts and path origins must be in the store even if they have a result.
        pending = _include_dependencies([run for run in runs if run not in self.results and run.variant in recipes])
        if pending:
            log_message(f"{variants[0].task}: {len(pending):,} of {len(runs):,} runs to do.")
        for stage in range(1 + max((run.variant.measurement_stage for run in pending), default=-1)):
            stage_runs = [run for run in runs if stage in (run.variant.training_stage, run.variant.measurement_stage)]
            runnable = [run for run in stage_runs if run in pending]
            runnable = [run for run in runnable if not self._should_skip(run.variant, run.variant.warm_start)]
            for task_keys in batched(dict.fromkeys(run.variant.task_key for run in runnable), MAX_CACHED_TASKS):
                group = [run for run in runnable if run.variant.task_key in task_keys]
                self._run_group(group, recipes, stage, len(stage_runs))
        self._run_directories.clear()

    def read_advice(self, variant: Variant) -> StoredAdvice | None:
        return read_record(self.result_directory / variant.advice_filename, StoredAdvice)

    def _should_skip(self, variant: Variant, *dependencies: Variant | None) -> bool:
        """A skipped arm can still supply its recipe, unless that needs `advise`. It cannot supply weights."""
        for other in dependencies:
            if other in self.skip_reasons and (other is variant.warm_start or (other and other.is_advised)):
                self.skip_reasons.setdefault(variant, f"It needs the arm {other.arm!r}.")
        return variant in self.skip_reasons

    def _read_result(self, run: PlannedRun) -> MeasuredRun | None:
        return read_record(self.result_directory / run.filename, MeasuredRun)

    def _load_result(self, run: PlannedRun, recipe: Recipe | None) -> MeasuredRun | None:
        stored = None if self.fresh else self._read_result(run)
        if stored is None or (recipe in (None, stored.result.recipe) and self.tasks.is_current(run.variant, stored)):
            return stored
        log_message(f"{run.label}: the stored result is not reused, since its data, code or recipe may have changed.")
        return None

    def _run_group(self, runs: list[PlannedRun], recipes: dict[Variant, Recipe], stage: int, stage_size: int) -> None:
        """`stage_size` includes finished runs, so that resuming changes neither thread counts nor results."""
        jobs = {self._build_job(run, recipes[run.variant]): run for run in runs}
        fingerprints = {run.variant: self.tasks.get_fingerprint(run.variant) for run in runs}

        def save_measurements(job: Job, trained: Run) -> None:
            variant, seed = run = jobs[job]
            origins = {label: PlannedRun(origin, seed) for label, origin in variant.path_origins.items()}
            directories = {label: self._run_directories.get(origin) for label, origin in origins.items()}
            with add_error_context(run.label):
                measured = collect_measurements(variant, trained, directories, fingerprints[variant])
            if stage == variant.measurement_stage:  # earlier stages lack the paths, and only fill the cache
                write_record(self.result_directory / run.filename, measured)

        outcomes = self.tasks.scheduler.run_jobs(
            list(jobs), description=runs[0].variant.task, on_run_end=save_measurements, total_job_count=stage_size
        )
        for run, outcome in zip(runs, outcomes, strict=True):
            if isinstance(outcome, InsufficientMemoryError):
                self.skip_reasons[run.variant] = str(outcome)
                continue
            assert isinstance(outcome.storage, RunDirectory)
            self._run_directories[run] = outcome.storage
            if stage == run.variant.measurement_stage and (measured := self._read_result(run)):
                self.results[run] = measured

    def _build_job(self, run: PlannedRun, recipe: Recipe) -> Job:
        variant, seed = run
        start = self._run_directories[PlannedRun(variant.warm_start, seed)] if variant.warm_start else None
        init = partial(start.load_tensors, get_snapshot_name(variant.config.start_at)) if start else None
        task, snapshots = self.tasks.get_task(variant), tuple(sorted(variant.snapshots))
        epoch_count = max(1, int(recipe.epochs)) if recipe.epochs else None
        point_count = epoch_count if variant.points == "epoch" else variant.points
        return Job(task, recipe, seed, init=init, point_count=point_count, snapshots=snapshots)

    def _get_advice(self, variant: Variant, baseline: Recipe, batch_size: int) -> tuple[Recipe, Recipe]:
        if variant not in self._advice:
            fingerprint = self.tasks.get_fingerprint(variant)
            advice = distributed.broadcast_object(None if self.fresh else self._load_advice(variant))
            if not (advice and advice.baseline == baseline and advice.fingerprint.matches(fingerprint)):
                advice = self._run_adviser(variant, baseline, batch_size)
            self._advice[variant] = advice
        return self._advice[variant].recipe, self._advice[variant].control

    def _load_advice(self, variant: Variant) -> StoredAdvice | None:
        """Advice from another adviser version is used only if no run remains to be trained with it."""
        advice = self.read_advice(variant)
        if advice is None or advice.adviser_version == ADVISER_VERSION:
            return advice
        runs = [run for run in self.study.planned_runs if run.variant.task == variant.task]
        pending = _include_dependencies([run for run in runs if not self._read_result(run)])
        return None if any(run.variant.inherits_from(variant) for run in pending) else advice

    def _run_adviser(self, variant: Variant, baseline: Recipe, batch_size: int) -> StoredAdvice:
        assert variant.config.advise
        log_message(f"{variant.label}: choosing a recipe.")
        start_time = time.perf_counter()
        advice = adviser.advise(
            self.tasks.get_task(variant),
            baseline,
            batch_size=batch_size,
            verify=False,  # the study's runs are the verification
            out=self.out,
            device=self.tasks.scheduler.device,
            fresh=self.fresh,
            **variant.config.advise.to_dict(),
        )
        stored = StoredAdvice(
            baseline=baseline,
            recipe=advice.recipe,
            control=advice.control,
            seconds=time.perf_counter() - start_time,
            fingerprint=self.tasks.get_fingerprint(variant),
            adviser_version=ADVISER_VERSION,
        )
        if distributed.is_group_leader():
            write_record(self.result_directory / variant.advice_filename, stored)
        return stored


def _include_dependencies(runs: Sequence[PlannedRun]) -> set[PlannedRun]:
    closure, added = set(runs), set(runs)
    while added := {PlannedRun(other, seed) for variant, seed in added for other in variant.dependencies} - closure:
        closure |= added
    return closure
