"""Time, memory and checkpoint overhead at 10 times the data, the parameters and the runs."""

import json
import sys
import tempfile
import time

import torch

import bigbatch as bb
from benchmarks.timing import time_subprocess, track_peak_memory
from bigbatch.store import RunDirectory
from bigbatch.training import Job, JobScheduler
from bigbatch.zoo import network

BASELINE = {"examples": 10_000, "width": 100, "runs": 4}
CASES = {
    "baseline": {},
    "10 x the data": {"examples": 100_000},
    "10 x the parameters": {"width": 390},
    "10 x the runs": {"runs": 40},
}


def measure_case(examples, width, runs):
    """Train into a store, then measure each run. Memory is the peak increase in RSS after a warm-up run."""

    def build_task(example_count):
        x = torch.randn(example_count, 100)
        return bb.Task(lambda: network("mlp", (100,), 10, hidden=width), (x, x[:, :10].argmax(1)))

    def time_checkpoint(*arguments):
        start_time = time.perf_counter()
        save_checkpoint(*arguments)
        save_durations.append(time.perf_counter() - start_time)

    torch.set_num_threads(1)
    save_checkpoint, save_durations = RunDirectory.save_checkpoint, []
    RunDirectory.save_checkpoint = time_checkpoint
    recipe = bb.Recipe(batch_size=100, epochs=4)
    bb.train(build_task(100), recipe, device="cpu")
    with track_peak_memory(torch.device("cpu")) as get_peak_bytes, tempfile.TemporaryDirectory() as out:
        start_time, task = time.perf_counter(), build_task(examples)
        finished_runs = JobScheduler(out=out, device="cpu").train_jobs(
            [Job(task, recipe, seed) for seed in range(runs)]
        )
        training_seconds = time.perf_counter() - start_time
        for run in finished_runs:
            bb.sharpness(bb.Objective(run.initial_model(), task.train), max_evaluations=3)
    return {
        "parameters": sum(parameter.numel() for parameter in task.build(0).parameters()),
        "training": training_seconds,
        "measuring": time.perf_counter() - start_time - training_seconds,
        "megabytes": get_peak_bytes() / 1e6,
        "checkpoints": sum(save_durations) / training_seconds,
    }


def list_cases(device, quick):
    quick_sizes = {"examples": 200, "runs": 1} if quick else {}
    return {name: (name, BASELINE | changes | quick_sizes) for name, changes in CASES.items()}


def run_case(case, device):
    """Runs on one CPU core, regardless of `device`."""
    name, sizes = case
    return {"case": name} | sizes | json.loads(time_subprocess("-m", __name__, json.dumps(sizes))[0])


def format_table(rows):
    header = "| Case | Examples | Parameters | Runs | Training (s) | Sharpness (s) | Added memory (MB) | Checkpoints |"
    line = "| {case} | {examples:,} | {parameters:,} | {runs} | {training:.1f} | {measuring:.1f} | {megabytes:.0f} | {checkpoints:.2%} |"  # noqa: E501
    return "\n".join([header, "|---" * 8 + "|", *(line.format(**row) for row in rows)])


if __name__ == "__main__":
    print(json.dumps(measure_case(**json.loads(sys.argv[1]))))
