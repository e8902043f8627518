"""Runs a job against the store: reuses a finished run, resumes an unfinished one, or starts a new one."""

import uuid
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import torch
from torch import nn

from bigbatch import __version__
from bigbatch.runtime import distributed
from bigbatch.runtime.device import describe_device
from bigbatch.runtime.progress import log_message
from bigbatch.store import Result, RunDirectory, RunHeader
from bigbatch.store.format import CorruptFileError
from bigbatch.store.identity import compute_digest, is_same_fingerprint
from bigbatch.training.controller import RunController
from bigbatch.training.job import InMemoryTensorStore, Job, Run, get_snapshot_name
from bigbatch.training.loop import TrainingLoop, select_execution_config
from bigbatch.training.prepared_task import PreparedTask
from bigbatch.training.tensorboard import write_curves


@dataclass(frozen=True)
class RunStore:
    root: Path
    fresh: bool
    session_id: str
    """Shared by the processes of one command, which reuse each other's runs even under `fresh`."""

    @classmethod
    def open(cls, root: str | Path | None, *, fresh: bool) -> "RunStore | None":
        return None if root is None else cls(Path(root), fresh, distributed.broadcast_object(uuid.uuid4().hex))


@dataclass(frozen=True)
class _Lookup:
    """What the store holds for a job. Without `result` or `can_resume`, the run starts from step 0."""

    directory: RunDirectory
    fingerprint: tuple[float, ...]
    header: RunHeader | None = None
    result: Result | None = None
    can_resume: bool = False


def run_job(job: Job, prepared: PreparedTask, store: RunStore | None, *, wait: bool = True) -> Run:
    """Raise `RunLockedError` if another process holds the run's lock and `wait` is False."""
    if job.point_count is None:
        data_size = prepared.get_data_size(job.recipe)
        epoch_count = prepared.count_total_examples(job.recipe) // data_size if data_size else 0
        job = replace(job, point_count=min(100, max(10, epoch_count)))
    if store is None:
        storage = InMemoryTensorStore()
        return Run(RunController(job, TrainingLoop(job, prepared), storage).run(), storage, prepared)

    with ExitStack() as locks:
        scratch_model = job.build_initial_model(prepared)  # for hashing, then for selecting the execution config
        lookup = distributed.broadcast_object(
            _lock_run(job, prepared, store, scratch_model, locks, wait) if distributed.is_group_leader() else None
        )
        assert lookup is not None
        directory, header = lookup.directory, lookup.header
        if lookup.result:
            if job.tensorboard and distributed.is_group_leader():
                write_curves(directory.path, lookup.result.history)
            return Run(lookup.result, directory, prepared)
        if header is None or not lookup.can_resume:
            header = _build_header(job, prepared, store, scratch_model, lookup)
        del scratch_model  # free its memory before training
        config = header.choices.apply_overrides(job.speed)
        job = replace(job, point_count=header.points, minimal_evaluation=header.brief, snapshots=header.snapshots)
        loop = TrainingLoop(job, prepared, config)  # may reject the recipe, so it precedes the deletion
        if distributed.is_group_leader():
            if not lookup.can_resume:
                directory.delete_files()
            directory.write_header(header.model_copy(update={"choices": config, "attempt": store.session_id}))
        return Run(RunController(job, loop, directory).run(), directory, prepared)


def _lock_run(
    job: Job, prepared: PreparedTask, store: RunStore, model: nn.Module, locks: ExitStack, wait: bool
) -> _Lookup:
    """Lock and inspect the job's directory. An equal hash with another fingerprint or precision gets a suffix."""
    name = compute_digest(prepared.identity[0], model, job.recipe.model_dump(mode="json", exclude_none=True), job.seed)[
        :16
    ]
    fingerprint, precision = prepared.compute_fingerprint(model), prepared.resolve_precision(job.recipe)
    for collision_index in count():
        directory = RunDirectory(store.root / "runs" / (f"{name}-{collision_index}" if collision_index else name))
        locks.enter_context(directory.acquire_lock(wait=wait))
        try:
            header = directory.read_header() if directory.is_started() else None
            if header is None or (
                header.choices.precision == precision and is_same_fingerprint(header.behaviour, fingerprint)
            ):
                return _inspect_run(job, prepared, store, _Lookup(directory, fingerprint, header))
        except CorruptFileError as error:
            log_message(f"Retraining: {error.path} is corrupt.")
            return _Lookup(directory, fingerprint)
        locks.close()
    raise AssertionError


def _inspect_run(job: Job, prepared: PreparedTask, store: RunStore, lookup: _Lookup) -> _Lookup:
    directory, header = lookup.directory, lookup.header
    if header is None or not _has_requested_outputs(header, job):
        return lookup
    is_same_session = header.attempt == store.session_id
    if store.fresh and not is_same_session:
        return lookup
    if not directory.is_finished():
        return replace(lookup, can_resume=True)
    _, is_fully_hashed = prepared.identity
    if not (is_same_session or is_fully_hashed):
        log_message("Retraining: the data cannot be hashed completely, so the stored run may have used different data.")
        return lookup
    result = directory.read_result()
    if result.status == "abandoned" and not (job.pruning_callback and job.pruning_callback(result.history)):
        return lookup
    for name in ("weights", "initial", "moments", *map(get_snapshot_name, job.snapshots)):
        directory.load_tensors(name)  # verifies the checksum
    return replace(lookup, result=result)


def _has_requested_outputs(header: RunHeader, job: Job) -> bool:
    has_curves = header.points >= (job.point_count or 0) and (job.minimal_evaluation or not header.brief)
    return has_curves and set(job.snapshots) <= set(header.snapshots)


def _build_header(job: Job, prepared: PreparedTask, store: RunStore, model: nn.Module, lookup: _Lookup) -> RunHeader:
    """Merge `points` and `snapshots` with the stored header, so that studies sharing a run do not retrain it."""
    previous = None if store.fresh else lookup.header
    return RunHeader(
        task=job.task.name,
        origin=None if job.task.origin is None else dict(job.task.origin),
        recipe=job.recipe,
        seed=job.seed,
        behaviour=lookup.fingerprint,
        attempt=store.session_id,
        points=max(job.point_count or 0, previous.points if previous else 0),
        brief=job.minimal_evaluation and (previous is None or previous.brief),
        snapshots=tuple(sorted({*job.snapshots, *(previous.snapshots if previous else ())})),
        choices=select_execution_config(job, prepared, model),
        device=describe_device(prepared.device),
        ranks=distributed.get_world_size(),
        versions={"bigbatch": __version__, "torch": str(torch.__version__)},
    )
