"""The loss landscape around each arm's minimum. It is shown beside a diagnosis, and never decides one."""

from collections.abc import Mapping

from bigbatch.core.errors import BigbatchError
from bigbatch.core.record import Record
from bigbatch.measure import AdaptiveSharpness, Path, Sharpness, adaptive_sharpness, path, sharpness
from bigbatch.runtime.progress import show_progress
from bigbatch.training import Run
from bigbatch.training.measurement import build_objective

_SAMPLE_SIZE, _MAX_EVALUATIONS, _PATH_POINTS = 2048, 12, 25


class Minimum(Record):
    sharpness: Sharpness
    adaptive: AdaptiveSharpness


class Evidence(Record):
    """
    Attributes:
        minima: By arm, for its first seed.
        paths: From the baseline's model to each other arm's.
        problem: The error, if the model could not be measured.
    """

    minima: dict[str, Minimum]
    paths: dict[str, Path]
    work: float
    problem: str | None = None


def measure_evidence(runs: Mapping[str, Run], *, work_unit: float) -> Evidence:
    """`work_unit` is the number of single-example gradients in a baseline run."""
    minima, paths, problem = {}, {}, None
    try:
        with show_progress("Measuring sharpness", len(runs)) as advance:
            objectives = {name: build_objective(run, sample=_SAMPLE_SIZE) for name, run in runs.items()}
            for name, objective in objectives.items():
                minima[name] = Minimum(
                    sharpness=sharpness(objective, max_evaluations=_MAX_EVALUATIONS),
                    adaptive=adaptive_sharpness(objective, max_evaluations=_MAX_EVALUATIONS),
                )
                if name != "baseline" and "baseline" in runs:
                    test = runs[name].prepared_task.splits.get("test")
                    paths[name] = path(objectives["baseline"], runs[name].model, points=_PATH_POINTS, test=test)
                advance(1)
    except BigbatchError as error:
        problem = str(error)
    work = sum(minimum.sharpness.cost.work + minimum.adaptive.cost.work for minimum in minima.values())
    work += sum(line.cost.work for line in paths.values())
    return Evidence(minima=minima, paths=paths, work=work / work_unit, problem=problem)
