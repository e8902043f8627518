"""Estimates a recipe's run time by timing a few training steps."""

import math
import statistics
import time

from bigbatch.core.record import Record
from bigbatch.runtime import memory
from bigbatch.runtime.device import synchronize
from bigbatch.training.job import Job
from bigbatch.training.loop import TrainingLoop
from bigbatch.training.prepared_task import PreparedTask

_GPU_WARMUP_STEPS = 3  # a CUDA graph is captured at the third step


class Timing(Record):
    batch_size: int
    step_seconds: float
    run_seconds: float
    """Extrapolated to the whole recipe, excluding evaluation."""
    memory_bytes: int
    """For weights, optimizer state and one micro-batch. Measured on a GPU, estimated on a CPU."""
    examples: int
    """The number of examples in the timed steps, warmup included."""


def time_steps(job: Job, prepared: PreparedTask, *, seconds: float = 0.3) -> Timing:
    """Measure the median time of the job's first steps: as many as fit in `seconds`, and at least two."""
    prepared.validate_recipe(job.recipe)
    recipe, device = job.recipe, prepared.device
    durations: list[float] = []
    with memory.track_peak_bytes(device) as get_peak_bytes:
        loop = TrainingLoop(job, prepared)
        warmup_steps = 1 if device.type == "cpu" else _GPU_WARMUP_STEPS
        states, start_time = loop.run_steps(), time.perf_counter()
        for state in states:
            synchronize(device)
            partial_batch_scale = max(1, min(2, recipe.batch_size / state.batch_size))
            durations.append((time.perf_counter() - start_time) * partial_batch_scale)
            if len(durations) > warmup_steps and sum(durations[warmup_steps:]) > seconds:
                break
            start_time = time.perf_counter()
        states.close()
    step_seconds = statistics.median(durations[warmup_steps:] or durations)
    return Timing(
        batch_size=recipe.batch_size,
        step_seconds=step_seconds,
        run_seconds=step_seconds * math.ceil(loop.length.total_examples / recipe.batch_size),
        memory_bytes=get_peak_bytes() or prepared.estimate_memory_bytes(recipe),
        examples=loop.examples_seen,
    )
