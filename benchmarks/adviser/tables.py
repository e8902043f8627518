"""Write the adviser's tables in docs/benchmarks.md from the files in results/."""

import json
import math
from collections.abc import Iterable, Sequence
from statistics import fmean

from benchmarks.adviser.tasks import CASES, RESULTS_DIRECTORY, get_results_path
from benchmarks.page import replace_marked_section

MAX_RECOVERY = 1.1
ARMS = {"scale": "`scale`", "one": "One trial", "three": "Up to three", "tpe": "TPE, 24 trials"}
VERDICTS = ("matches", "cannot tell", "worse", "unverified")


class TaskResults:
    def __init__(self, name: str) -> None:
        self.name, self.is_held_out = name, CASES[name].role == "held out"
        self.stages = json.loads(get_results_path(name).read_text())

    def get_mean(self, stage: str) -> float:
        """NaN if any seed diverged."""
        return fmean(math.nan if score is None else score for score in self.stages[stage]["scores"])

    def format_score(self, stage: str) -> str:
        if stage not in self.stages:
            return "not run"
        mean = self.get_mean(stage)
        return f"{100 * mean:.1f}%" if self.stages["baseline"]["metric"] == "accuracy" else f"{mean:.3f}"

    def get_recovery(self, arm: str, ratio: int) -> float | None:
        """A recipe that diverges recovers nothing."""
        if f"{arm}-{ratio}" not in self.stages:
            return None
        baseline, unchanged, score = map(self.get_mean, ("baseline", f"unchanged-{ratio}", f"{arm}-{ratio}"))
        return 0.0 if math.isnan(score) else (score - unchanged) / (baseline - unchanged)


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def format_percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.0%}"


def format_summary(tasks: list[TaskResults]) -> str:
    def summarize(subset: list[TaskResults], arm: str, ratio: int) -> str:
        recoveries = [task.get_recovery(arm, ratio) for task in subset]
        if not recoveries or None in recoveries:
            return "-"
        capped = [min(recovery, MAX_RECOVERY) for recovery in recoveries]
        return f"{fmean(capped):.0%}, {min(capped):.0%}"

    rows = []
    for ratio in 16, 64:
        subsets = {"all": tasks, "held out": [task for task in tasks if task.is_held_out]}
        if len(with_tpe := [task for task in tasks if f"tpe-{ratio}" in task.stages]) < len(tasks):
            subsets["with TPE"] = with_tpe
        for label, subset in subsets.items():
            rows.append([f"{ratio}x, {len(subset)} tasks: {label}", *(summarize(subset, arm, ratio) for arm in ARMS)])
    return format_table(["Mean, worst task", *ARMS.values()], rows)


def format_tasks(tasks: list[TaskResults]) -> str:
    rows = [
        [
            task.name + " (held out)" * task.is_held_out,
            str(len(task.stages["baseline"]["scores"])),
            *map(task.format_score, ("baseline", "control")),
            " / ".join(task.format_score(f"unchanged-{ratio}") for ratio in (16, 64)),
            *(" / ".join(format_percent(task.get_recovery(arm, ratio)) for ratio in (16, 64)) for arm in ARMS),
        ]
        for task in tasks
    ]
    return format_table(["16x / 64x", "Seeds", "Baseline", "Control", "Unchanged", *ARMS.values()], rows)


def format_calibration() -> str:
    scenarios = json.loads((RESULTS_DIRECTORY / "calibration.json").read_text())["scenarios"]
    rows = [
        [name, *(f"{counts.get(verdict, 0) / sum(counts.values()):.1%}" for verdict in VERDICTS)]
        for name, counts in scenarios.items()
    ]
    return format_table(["Truth", *(f"`{verdict}`" for verdict in VERDICTS)], rows)


def main() -> None:
    tasks = [TaskResults(name) for name in CASES]
    sections = {"summary": format_summary(tasks), "tasks": format_tasks(tasks), "calibration": format_calibration()}
    for name, content in sections.items():
        replace_marked_section("benchmarks.md", f"adviser-{name}", content)


if __name__ == "__main__":
    main()
