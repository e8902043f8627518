"""Run independent jobs in forked processes. For small models, one job per core beats intra-op parallelism."""

import ctypes
import multiprocessing
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from bigbatch.core.errors import BigbatchError
from bigbatch.runtime import interrupts, memory, progress

_SMALL_JOB_BYTES = 64 << 20
_PR_SET_PDEATHSIG = 1


def choose_worker_count(job_count: int, device: torch.device, job_bytes: int) -> int:
    """Return how many jobs to run concurrently, when each needs `job_bytes` of memory."""
    # Tasks contain closures, so workers must be forked. That is safe only on Linux, and without a GPU driver.
    if sys.platform != "linux" or torch.accelerator.is_available() or multiprocessing.current_process().daemon:
        return 1
    core_count = torch.get_num_threads()
    count = max(1, min(job_count, core_count, memory.get_available_bytes(device) // (2 * job_bytes + _SMALL_JOB_BYTES)))
    # A forked worker has one thread, so a few large jobs on many cores are faster sequentially.
    return count if 2 * count > core_count or job_bytes < _SMALL_JOB_BYTES else 1


def run_in_workers[T](
    jobs: Sequence[Callable[[], T]],
    *,
    max_workers: int,
    description: str,
    progress_weights: Sequence[float] | None = None,
) -> list[T]:
    """Run `jobs` under one progress bar, in which they have relative weights. Return their results in order."""
    weights = progress_weights or [1.0] * len(jobs)
    reported_fractions = [0.0] * len(jobs)
    results: dict[int, T] = {}
    with progress.show_progress(description, sum(weights)) as advance:

        def report_progress(index: int, fraction: float) -> None:
            advance(max(0, fraction - reported_fractions[index]) * weights[index])
            reported_fractions[index] = max(fraction, reported_fractions[index])

        run_jobs = partial(_run_forked, max_workers=max_workers) if max_workers > 1 else _run_sequentially
        for index, result in run_jobs(jobs, report_progress):
            results[index] = result
            report_progress(index, 1)
    return [results[index] for index in range(len(jobs))]


def _run_sequentially[T](
    jobs: Sequence[Callable[[], T]], report_progress: Callable[[int, float], None]
) -> Iterator[tuple[int, T]]:
    for index, job in enumerate(jobs):
        with progress.redirect_progress(partial(report_progress, index)):
            result = job()
        yield index, result


def _run_forked[T](
    jobs: Sequence[Callable[[], T]], report_progress: Callable[[int, float], None], *, max_workers: int
) -> Iterator[tuple[int, T]]:
    """Fork one process per job, so that leaked resources are freed when the job ends."""
    context = multiprocessing.get_context("fork")
    fractions = context.RawArray("d", len(jobs))
    pending = list(reversed(range(len(jobs))))
    running: dict[Any, tuple[int, multiprocessing.process.BaseProcess]] = {}
    try:
        with interrupts.use_signal_handler(interrupts.raise_interrupted):
            while pending or running:
                while pending and len(running) < max_workers:
                    index = pending.pop()
                    receiver, sender = context.Pipe(duplex=False)
                    with sender:
                        worker = context.Process(target=_run_worker, args=(jobs[index], sender, fractions, index))
                        worker.start()
                    running[receiver] = index, worker
                for ready in wait(list(running), timeout=0.25):
                    index, process = running.pop(ready)
                    yield index, _receive_result(ready, process)
                for index, _ in running.values():
                    report_progress(index, fractions[index])
    finally:
        for _, process in running.values():
            process.terminate()  # SIGTERM lets the worker save a checkpoint
        for receiver, (_, process) in running.items():
            with receiver:
                wait([receiver])
            process.kill()
            process.join()


def _run_worker(job: Callable[[], Any], sender: Connection, fractions: Any, index: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.setpgid(0, 0)  # receive the terminal's SIGINT only through the parent
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    torch.set_num_threads(1)
    progress.reset_display()
    try:
        with progress.redirect_progress(lambda fraction: fractions.__setitem__(index, fraction)):
            message = pickle.dumps((job(), None))
    except BaseException as error:
        traceback_text = traceback.format_exc()
        try:
            message = pickle.dumps((error, traceback_text))
            pickle.loads(message)
        except Exception:
            message = pickle.dumps((RuntimeError(repr(error)), traceback_text))
    sys.stdout.flush()
    sender.send_bytes(message)


def _receive_result(receiver: Any, process: multiprocessing.process.BaseProcess) -> Any:
    with receiver:
        try:
            value, traceback_text = pickle.loads(receiver.recv_bytes())
        except EOFError:
            process.join()
            raise BigbatchError(
                f"a worker process exited with code {process.exitcode}, possibly out of memory. "
                "Lower OMP_NUM_THREADS to run fewer workers, and run the command again."
            ) from None
    process.join()
    if traceback_text is None:
        return value
    value.add_note(f"\nIn a worker process:\n{traceback_text}")
    raise value
