"""Aggregates a study's runs: statistics over seeds, and comparisons between arms."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from bigbatch.adviser.verdict import estimate_difference
from bigbatch.core.text import is_fraction
from bigbatch.study.layout import FigureLayout, TableLayout
from bigbatch.study.loading import Study
from bigbatch.study.plan import PlannedRun, Variant
from bigbatch.study.results import Contrast, MeasuredRun, Row, SkippedRuns, Statistic, StudyResult


def summarize_study(
    study: Study,
    results: Mapping[PlannedRun, MeasuredRun],
    skip_reasons: Mapping[Variant, str],
    search_seconds: Mapping[Variant, float],
) -> StudyResult:
    file = study.file
    rows = [
        _build_row(variant, runs, search_seconds.get(variant, 0.0))
        for variant in study.variants
        if (runs := [results[planned] for seed in file.seed_list if (planned := PlannedRun(variant, seed)) in results])
    ]
    measured_labels = [label for label in file.measure if any(label in row.values for row in rows)]
    tables = file.tables or (TableLayout(columns=("score", "train_loss", *measured_labels, "batch_size", "steps")),)
    return StudyResult(
        name=study.name,
        title=file.title or study.name,
        description=file.description,
        quick=study.quick,
        changes=study.changes,
        rows=tuple(rows),
        contrasts=tuple(contrast for table in tables for contrast in _compute_contrasts(table, rows)),
        not_run=group_skipped_runs((run for run in study.planned_runs if run not in results), skip_reasons),
        titles=file.quantity_titles,
        tables=tables,
        figures=file.figures or tuple(_build_default_figures(study, rows, ("score", *measured_labels))),
        departures=file.departures,
        sources=study.sources,
    )


def group_skipped_runs(runs: Iterable[PlannedRun], skip_reasons: Mapping[Variant, str]) -> tuple[SkippedRuns, ...]:
    arms: dict[tuple[str, str], Counter[str]] = {}
    for variant, _ in runs:
        if variant in skip_reasons:
            arms.setdefault((variant.task, skip_reasons[variant]), Counter())[variant.arm] += 1
    return tuple(
        SkippedRuns(task=task, arms=tuple(counts), runs=counts.total(), reason=reason)
        for (task, reason), counts in arms.items()
    )


def _build_row(variant: Variant, runs: Sequence[MeasuredRun], search_seconds: float) -> Row:
    names = dict.fromkeys(name for run in runs for name in run.values)
    values = {name: _compute_statistic(samples) for name in names if (samples := _get_finished_values(runs, name))}
    task, arm, settings = variant.task, variant.arm, variant.settings
    return Row(task=task, arm=arm, settings=settings, runs=tuple(runs), values=values, search_seconds=search_seconds)


def _compute_statistic(samples: Sequence[float]) -> Statistic:
    if len(samples) > 1 and all(map(math.isfinite, samples)):
        return Statistic(mean=statistics.mean(samples), sd=statistics.stdev(samples), count=len(samples))
    return Statistic(mean=sum(samples) / len(samples), sd=None, count=len(samples))


def _get_finished_values(runs: Sequence[MeasuredRun], quantity: str) -> list[float]:
    return [run.values[quantity] for run in runs if quantity in run.values and not run.diverged]


def _compute_contrasts(table: TableLayout, rows: Sequence[Row]) -> Iterator[Contrast]:
    """Rows with a diverged seed are omitted, since the remaining seeds give a biased mean."""
    references = [row for row in rows if row.arm == table.against]
    for index, row in enumerate(rows):
        reference = row.find_reference(references) if table.includes_arm(row.arm) else None
        if reference is None or reference is row or row.diverged_count or reference.diverged_count:
            continue
        for quantity in (name for name in table.columns if name in row.values and name in reference.values):
            if row.is_unresolved(quantity) or reference.is_unresolved(quantity):
                continue
            if is_fraction(row.runs[0].result.score if quantity == "score" else quantity):
                samples, reference_samples = (_get_finished_values(side.runs, quantity) for side in (row, reference))
                gain = estimate_difference(samples, reference_samples, confidence=0.95)
                interval = gain.interval if all(map(math.isfinite, gain.interval)) else None
                yield Contrast(row=index, against=reference.arm, quantity=quantity, value=gain.value, interval=interval)
            elif reference_mean := reference.values[quantity].mean:
                ratio = row.values[quantity].mean / reference_mean
                yield Contrast(row=index, against=reference.arm, quantity=quantity, value=ratio)


def _build_default_figures(study: Study, rows: Sequence[Row], quantities: tuple[str, ...]) -> Iterator[FigureLayout]:
    swept_keys = dict.fromkeys(key for row in rows for key in row.settings)
    for key in swept_keys:
        arms = tuple(dict.fromkeys(row.arm for row in rows if key in row.settings or not row.settings))
        x = "start_epoch" if key == "start_at" else key
        yield FigureLayout(kind="sweep", title=f"By {x}", x=x, y=quantities, arms=arms)
    if not swept_keys:
        yield FigureLayout(kind="arms", title="By arm", y=quantities)
    if study.file.points != 0:
        yield FigureLayout(kind="curves", title="Learning curves", y=("score", "batch_loss"))
    measurements = study.file.measure.items()
    if along := tuple(label for label, config in measurements if config.along):
        yield FigureLayout(kind="trajectory", title="Along the runs", y=along)
    if paths := tuple(label for label, config in measurements if config.between):
        yield FigureLayout(kind="path", title="Between the minimizers", y=paths)
