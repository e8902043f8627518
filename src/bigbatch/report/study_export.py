"""Exports a study as CSV files."""

import csv
import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from bigbatch.core.files import write_atomically
from bigbatch.core.text import escape_control_characters
from bigbatch.report.study_labels import format_setting
from bigbatch.study.results import Row, StudyResult

_FORMULA_PREFIXES = tuple("=+-@")
_UNRESOLVED = "not resolved"


def export_csv(study: StudyResult, directory: Path) -> dict[str, Path]:
    """Write `runs.csv`, with one row per run, and `summary.csv`, with one row per arm and quantity."""
    tables = {"runs": _format_csv([*_iter_run_records(study)]), "summary": _format_csv([*_iter_summary_records(study)])}
    return {name: write_atomically(directory / f"{name}.csv", text) for name, text in tables.items()}


def _iter_row_keys(study: StudyResult) -> Iterator[tuple[Row, dict[str, Any]]]:
    swept_keys = dict.fromkeys(key for row in study.rows for key in row.settings)
    for row in study.rows:
        yield row, {"task": row.task, "arm": row.arm} | swept_keys | row.settings


def _iter_run_records(study: StudyResult) -> Iterator[dict[str, Any]]:
    for row, keys in _iter_row_keys(study):
        for run in row.runs:
            metadata = {"seed": run.result.seed, "status": run.result.status, "device": run.device}
            yield keys | metadata | run.values | dict.fromkeys(run.unresolved, _UNRESOLVED)


def _iter_summary_records(study: StudyResult) -> Iterator[dict[str, Any]]:
    for row, keys in _iter_row_keys(study):
        for quantity, statistic in row.values.items():
            published = (*study.published(row, quantity), None, None)
            yield keys | {
                "quantity": quantity,
                "mean": _UNRESOLVED if row.is_unresolved(quantity) else statistic.mean,
                "sd": None if row.is_unresolved(quantity) else statistic.sd,
                "seeds": statistic.count,
                "diverged": row.diverged_count,
                "published_mean": published[0],
                "published_sd": published[1],
            }


def _format_csv(records: list[Mapping[str, Any]]) -> str:
    header = list(dict.fromkeys(key for record in records for key in record))
    text = io.StringIO()
    rows = [header, *(map(record.get, header) for record in records)]
    csv.writer(text).writerows(map(_escape_cell, cells) for cells in rows)
    return text.getvalue()


def _escape_cell(value: Any) -> Any:
    """Prefix text with an apostrophe if a spreadsheet would evaluate it as a formula."""
    if value is None or isinstance(value, int | float):
        return int(value) if isinstance(value, float) and value.is_integer() else value
    text = escape_control_characters(format_setting(value))
    return f"'{text}" if text.lstrip().startswith(_FORMULA_PREFIXES) else text
