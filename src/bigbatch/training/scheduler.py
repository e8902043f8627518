"""Scheduling of multiple jobs across worker processes and ranks."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch

from bigbatch.core.task import Task
from bigbatch.methods import build_methods
from bigbatch.optim.factory import build_optimizer
from bigbatch.runtime import distributed, workers
from bigbatch.runtime.accumulation import InsufficientMemoryError
from bigbatch.runtime.device import resolve_device
from bigbatch.store import Result
from bigbatch.store.run_directory import RunLockedError
from bigbatch.training.job import Job, Run, RunStorage
from bigbatch.training.loop import build_method_context
from bigbatch.training.prepared_task import PreparedTask
from bigbatch.training.run_store import RunStore, run_job

type _Outcome = tuple[Result, RunStorage] | InsufficientMemoryError  # picklable, unlike a Run


class JobScheduler:
    """Trains jobs in parallel: one per CPU core, and across ranks inside `distributed()`.

    Prepared tasks are cached, so use one scheduler for a whole search or study, and do not modify its data meanwhile.
    """

    def __init__(
        self, *, out: str | Path | None = None, device: str | torch.device | None = None, fresh: bool = False
    ) -> None:
        self.device = resolve_device(device)
        self._store = RunStore.open(out, fresh=fresh)
        self._prepared_tasks: dict[Task, PreparedTask] = {}

    def prepare_task(self, task: Task) -> PreparedTask:
        """Validate `task` and move it to the device. The result is cached until `release_task`."""
        if task not in self._prepared_tasks:
            self._prepared_tasks[task] = PreparedTask.from_task(task, self.device)
        return self._prepared_tasks[task]

    def release_task(self, task: Task) -> None:
        self._prepared_tasks.pop(task, None)

    def validate_job(self, job: Job) -> None:
        """Raise any error that `job` would raise before its first step."""
        prepared = self.prepare_task(job.task)
        prepared.validate_recipe(job.recipe)
        model = prepared.build_model(job.seed)
        build_methods(build_method_context(prepared, job.recipe, model))
        build_optimizer(job.recipe, model)

    def train_jobs(self, jobs: Sequence[Job], *, description: str = "Training") -> list[Run]:
        """Return one run per job, in order."""
        runs = []
        for run in self.run_jobs(jobs, description=description):
            if isinstance(run, InsufficientMemoryError):
                raise run
            runs.append(run)
        return runs

    def run_jobs(
        self,
        jobs: Sequence[Job],
        *,
        description: str = "Training",
        on_run_end: Callable[[Job, Run], object] | None = None,
        total_job_count: int | None = None,
    ) -> list[Run | InsufficientMemoryError]:
        """Like `train_jobs`, but return an out-of-memory error in place of its run instead of raising it.

        Args:
            on_run_end: Called with each job and its run, in the worker process and under the run's lock.
            total_job_count: The original number of jobs, if `jobs` is what remains after an interruption. It sets the
                threads per worker, and therefore the rounding, which must not depend on the interruption.
        """
        outcomes = self._validate_jobs(jobs)
        costs = {index: self._estimate_cost(job) for index, job in enumerate(jobs) if index not in outcomes}
        pending = sorted(costs, key=lambda index: -costs[index])  # longest first, to balance the workers
        job_bytes = (self.prepare_task(jobs[index].task).estimate_memory_bytes(jobs[index].recipe) for index in pending)
        pool_size = workers.choose_worker_count(total_job_count or len(pending), self.device, max(job_bytes, default=0))

        def run_in_workers(indices: list[int], *, wait: bool) -> dict[int, _Outcome]:
            if not indices:
                return {}
            calls = [partial(self._run_job, jobs[index], on_run_end, wait=wait) for index in indices]
            sizes = [costs[index] for index in indices]
            with distributed.disable_distributed():
                results = workers.run_in_workers(
                    calls, max_workers=pool_size, description=description, progress_weights=sizes
                )
            return {index: outcome for index, outcome in zip(indices, results, strict=True) if outcome is not None}

        assigned = pending[distributed.get_rank() :: distributed.get_world_size()]
        if self._store is None:
            for rank_outcomes in distributed.all_gather_object(run_in_workers(assigned, wait=True)):
                outcomes |= rank_outcomes
        else:
            # Ranks synchronize only through the store's locks, so a surviving rank resumes the run of one that dies.
            unassigned = [index for index in reversed(pending) if index not in assigned]
            outcomes |= run_in_workers(assigned + unassigned, wait=False)
            outcomes |= run_in_workers([index for index in pending if index not in outcomes], wait=True)
        return [
            outcome
            if isinstance(outcome := outcomes[index], InsufficientMemoryError)
            else Run(*outcome, self.prepare_task(job.task))
            for index, job in enumerate(jobs)
        ]

    def _validate_jobs(self, jobs: Sequence[Job]) -> dict[int, _Outcome]:
        """Validate each distinct task and recipe once. Return the out-of-memory errors by job index."""
        keys, errors = [(job.task, job.recipe) for job in jobs], {}
        for key, job in dict(zip(keys, jobs, strict=True)).items():
            try:
                self.validate_job(job)
            except InsufficientMemoryError as error:
                errors[key] = error
            if self._store:
                _ = self.prepare_task(job.task).identity  # cache the hash before the workers fork
        return {index: errors[key] for index, key in enumerate(keys) if key in errors}

    def _run_job(self, job: Job, on_run_end: Callable[[Job, Run], object] | None, *, wait: bool) -> _Outcome | None:
        """Return None if another process holds the run's lock and `wait` is False."""
        try:
            run = run_job(job, self.prepare_task(job.task), self._store, wait=wait)
            if on_run_end is not None:
                with run.storage.acquire_lock(wait=wait):
                    on_run_end(job, run)
        except RunLockedError:
            return None
        except InsufficientMemoryError as error:
            return error
        return run.result, run.storage

    def _estimate_cost(self, job: Job) -> float:
        """Estimate relative run time from the work per example, the weight update and Python's overhead per step."""
        prepared = self.prepare_task(job.task)
        step_cost = (10 * prepared.weight_bytes + 2e6) / job.recipe.batch_size
        return prepared.count_total_examples(job.recipe) * (
            prepared.example_bytes + prepared.weight_bytes / 20 + step_cost
        )
