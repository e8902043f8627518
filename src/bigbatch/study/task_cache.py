"""Loads the tasks of a study, and resolves what depends on their data."""

from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from bigbatch.core.recipe import Recipe
from bigbatch.core.task import Task
from bigbatch.runtime.precision import has_bfloat16
from bigbatch.store.identity import compute_digest
from bigbatch.study.plan import AdviceProvider, Variant, add_error_context, estimate_advice
from bigbatch.study.results import Fingerprint, MeasuredRun
from bigbatch.training import InsufficientMemoryError, Job, JobScheduler, PreparedTask
from bigbatch.zoo import DataUnavailable, build_task

MAX_CACHED_TASKS = 4


class TaskCache:
    """An LRU cache of `MAX_CACHED_TASKS` tasks, which bounds the device memory of a sweep over tasks."""

    def __init__(self, scheduler: JobScheduler, *, data_dir: str | Path | None, base_directory: Path) -> None:
        self.scheduler = scheduler
        self._build_task = partial(build_task, data_dir=data_dir, base_directory=base_directory)
        self._tasks: OrderedDict[str, Task] = OrderedDict()
        self._fingerprints: dict[str, Fingerprint] = {}
        self._available_keys: set[str] = set()

    def get_task(self, variant: Variant, *, download: bool = False) -> Task:
        key = variant.task_key
        if key not in self._tasks:
            if len(self._tasks) == MAX_CACHED_TASKS:
                self.scheduler.release_task(self._tasks.popitem(last=False)[1])
            self._tasks[key] = self._build_task(variant.spec, download=download)
            self._available_keys.add(key)
        self._tasks.move_to_end(key)
        return self._tasks[key]

    def get_prepared_task(self, variant: Variant) -> PreparedTask:
        return self.scheduler.prepare_task(self.get_task(variant))

    def get_data_size(self, variant: Variant) -> int:
        return self.get_task(variant).splits["train"].size

    def build_recipe(self, variant: Variant, get_advice: AdviceProvider = estimate_advice) -> Recipe:
        return variant.build_recipe(partial(self.get_data_size, variant), get_advice)

    def get_fingerprint(self, variant: Variant) -> Fingerprint:
        """Fingerprint the variant's task together with the tasks of its warm starts."""
        if variant.task_key not in self._fingerprints:
            self._fingerprints[variant.task_key] = _fingerprint_task(self.get_prepared_task(variant))
        fingerprint = self._fingerprints[variant.task_key]
        if variant.warm_start is None:
            return fingerprint
        start_digest = self.get_fingerprint(variant.warm_start).digest
        combined = fingerprint.digest and start_digest and compute_digest(fingerprint.digest, start_digest)
        return Fingerprint(digest=combined, behaviour=fingerprint.behaviour)

    def is_current(self, variant: Variant, run: MeasuredRun) -> bool:
        """Whether `run` used the current data and code. True if the data is unavailable."""
        return not self._has_data(variant) or run.fingerprint.matches(self.get_fingerprint(variant))

    def _has_data(self, variant: Variant) -> bool:
        start = variant.warm_start
        return variant.task_key in self._available_keys and (start is None or self._has_data(start))

    def validate_variants(self, variants: Sequence[Variant], *, download: bool) -> dict[Variant, str]:
        """Raise configuration errors before training. Returns the variants that must be skipped, with the reasons."""
        data_errors: dict[str, str] = {}
        skip_reasons: dict[Variant, str] = {}
        for variant in sorted(variants, key=lambda variant: variant.task_key):
            with add_error_context(variant.label):
                try:
                    if variant.task_key not in data_errors:
                        task = self.get_task(variant, download=download)
                        self.scheduler.validate_job(Job(task, self.build_recipe(variant)))
                        variant.build_objective_options(partial(self.get_data_size, variant))
                except DataUnavailable as error:
                    data_errors[variant.task_key] = str(error)
                except InsufficientMemoryError as error:
                    skip_reasons[variant] = str(error)
            if variant.task_key in data_errors:
                skip_reasons[variant] = data_errors[variant.task_key]
        return skip_reasons


def _fingerprint_task(prepared_task: PreparedTask) -> Fingerprint:
    model, (data_hash, is_complete) = prepared_task.build_model(0), prepared_task.identity
    task_hash = compute_digest(data_hash, model) if is_complete else None
    # Format 1 may hold results of a user's task in automatic bfloat16, so the run store has to check their precision.
    if task_hash and has_bfloat16(prepared_task.device) and not prepared_task.task.auto_bfloat16:
        task_hash = compute_digest(task_hash, "float32")
    # Outputs differ between devices, so compare them only for user code, which can change without changing the hash.
    has_user_code = "search_path" in (prepared_task.task.origin or {})
    return Fingerprint(digest=task_hash, behaviour=prepared_task.compute_fingerprint(model) if has_user_code else ())
