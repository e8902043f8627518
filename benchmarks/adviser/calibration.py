"""How often the whole of `advise` reaches each verdict, on simulated scores and on resampled real runs.

    python -m benchmarks.adviser.calibration --out bigbatch-out

It needs the baseline stage of run.py for REAL_TASK.
"""

import argparse
import contextlib
import io
import json
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np

import bigbatch as bb
from benchmarks.adviser.run import TaskBenchmark
from benchmarks.adviser.tasks import RESULTS_DIRECTORY
from bigbatch.adviser.verdict import get_default_margin
from bigbatch.training import Job

EXPERIMENT_COUNT, MAX_SEEDS = 1000, 40
REAL_TASK, REAL_SEEDS = "F1 on MNIST", range(200, 230)
RECIPE = bb.Recipe(batch_size=32, epochs=10, optimizer={"name": "sgd", "lr": 0.1})


def count_verdicts(draw_baseline, draw_candidate, *, margin: float, add_seeds: bool = False) -> Counter:
    """All large-batch recipes score alike. With `add_seeds`, `cannot tell` gets the seeds that it asks for."""
    verdicts = Counter()
    for _ in range(EXPERIMENT_COUNT):
        train = cache(
            lambda recipe, seed: draw_baseline() if recipe.batch_size == RECIPE.batch_size else draw_candidate()
        )
        seeds = None
        while True:
            advice = bb.advise(train, RECIPE, 512, margin=margin, seeds=seeds, explain=False, higher_is_better=True)
            seeds = len(advice.arms["advised"].scores) + (advice.judgement.more_seeds or MAX_SEEDS)
            if not add_seeds or advice.verdict != "cannot tell" or seeds > MAX_SEEDS:
                break
        verdicts["matches" if advice.verdict == "better" else advice.verdict] += 1
    return verdicts


def train_real_scores(out: Path) -> tuple[list[float], list[float]]:
    benchmark = TaskBenchmark(REAL_TASK, out)
    recipes = benchmark.baseline, benchmark.get_advice(64, budget=0).recipe
    jobs = (
        [Job(benchmark.task, recipe, seed, point_count=0, minimal_evaluation=True) for seed in REAL_SEEDS]
        for recipe in recipes
    )
    small, large = ([run.score for run in benchmark.scheduler.train_jobs(arm)] for arm in jobs)
    return small, large


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="the store for the runs")
    small, large = train_real_scores(parser.parse_args().out)
    rng, real_margin = np.random.default_rng(0), get_default_margin(float(np.mean(small)), True)

    def simulate(loss: float, deviation: float = 0.5, ratio: float = 1, **options) -> Counter:
        """`loss` and the baseline's standard deviation are in margins. `ratio` is the candidate's deviation over it."""
        return count_verdicts(
            lambda: rng.normal(0, deviation), lambda: rng.normal(-loss, ratio * deviation), margin=1, **options
        )

    def resample(loss: float) -> Counter:
        """The large batch's scores are shifted so that its true loss is `loss` margins."""
        shift = np.mean(small) - np.mean(large) - loss * real_margin
        # Distinct runs can tie in accuracy. The jitter stands for their different training losses.
        return count_verdicts(
            lambda: rng.choice(small) + 1e-9 * rng.random(),
            lambda: rng.choice(large) + shift + 1e-9 * rng.random(),
            margin=real_margin,
        )

    with contextlib.redirect_stderr(io.StringIO()):
        scenarios = {
            "Loss equal to the margin": simulate(1),
            "The same, with a large batch twice as noisy": simulate(1, ratio=2),
            "The same, adding the seeds asked for, up to 40": simulate(1, ratio=2, add_seeds=True),
            "Real runs, loss equal to the margin": resample(1),
            "No loss": simulate(0),
            "No loss, and half the noise": simulate(0, deviation=0.25),
            "Real runs, no loss": resample(0),
        }
    results = {"scenarios": scenarios, "real_scores": {"baseline": small, "advised": large}}
    (RESULTS_DIRECTORY / "calibration.json").write_text(json.dumps(results) + "\n")
    print(scenarios)


if __name__ == "__main__":
    main()
