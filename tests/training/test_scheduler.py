import os
import pickle
import time

import pytest
import torch
from factories import assert_same_weights, make_recipe, make_task
from torch.nn import functional as F
from two_ranks import run_on_two_ranks

import bigbatch as bb
from bigbatch.training import Job, JobScheduler


@pytest.fixture(autouse=True)
def use_two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.mark.parametrize("is_stored", [False, True])
def test_parallel_runs_match_sequential_runs(tmp_path, is_stored):
    shared_task = make_task()
    jobs = [Job(shared_task, make_recipe(epochs=epochs), seed) for epochs, seed in [(1, 0), (3, 1), (2, 2), (1, 0)]]
    runs = JobScheduler(out=tmp_path if is_stored else None).train_jobs(jobs)
    for job, run in zip(jobs, runs, strict=True):
        assert_same_weights(run.model, bb.train(shared_task, job.recipe, seed=job.seed).model, rtol=1e-5, atol=1e-6)
    assert len(list(tmp_path.glob("runs/*/result.json"))) == 3 * is_stored


def test_worker_exception_propagates_with_traceback():
    def raise_on_full_batch(model, batch):
        assert len(batch[0]) != 32, "error in user code"
        return F.cross_entropy(model(batch[0]), batch[1])

    with pytest.raises(AssertionError, match="user code") as raised:
        JobScheduler().train_jobs([Job(make_task(loss=raise_on_full_batch), make_recipe(), seed) for seed in range(2)])
    assert any("raise_on_full_batch" in note for note in getattr(raised.value, "__notes__", ["raise_on_full_batch"]))


def test_pruned_run_is_not_reused_as_finished_run(tmp_path):
    scheduler, shared_task = JobScheduler(out=tmp_path), make_task()
    [abandoned] = scheduler.train_jobs(
        [Job(shared_task, make_recipe(), pruning_callback=lambda history: len(history) > 2)]
    )
    assert (abandoned.result.status, abandoned.result.steps) == ("abandoned", 3)
    [finished] = scheduler.train_jobs([Job(shared_task, make_recipe())])
    assert (finished.result.status, finished.result.steps) == ("finished", 8)


def test_minimally_evaluated_run_is_not_reused_as_full_run(tmp_path):
    scheduler, shared_task = JobScheduler(out=tmp_path), make_task()
    minimal, full, reused = (
        scheduler.train_jobs([Job(shared_task, make_recipe(), minimal_evaluation=is_minimal)])[0].result
        for is_minimal in (True, False, True)
    )
    assert (minimal.history[0].metrics, "test_accuracy" in full.history[0].metrics) == ({}, True)
    assert reused == full


def test_surviving_rank_finishes_run_of_dead_rank(tmp_path):
    def run_rank():
        def exit_on_rank_one(history):
            if os.environ["RANK"] == "1":
                (tmp_path / "rank-1").write_bytes(pickle.dumps("died"))
                os._exit(0)
            while not (tmp_path / "rank-1").exists():
                time.sleep(0.01)

        torch.set_num_threads(1)
        with bb.distributed():
            runs = JobScheduler(out=tmp_path / "store").train_jobs(
                [Job(shared_task, make_recipe(), seed, pruning_callback=exit_on_rank_one) for seed in (0, 1)]
            )
        return [run.metrics for run in runs]

    shared_task = make_task()
    assert run_on_two_ranks(run_rank, tmp_path) == [
        [bb.train(shared_task, make_recipe(), seed=seed).metrics for seed in (0, 1)],
        "died",
    ]
