import csv
import html
from pathlib import Path

import pytest

from bigbatch import BigbatchError
from bigbatch.report.blocks import LazyFigure, Table, build_report
from bigbatch.study import built_in, load_study

SOURCE = """
citation = "Someone (2020)"
departures = ["The source had more data."]
figures = [{ task = "mlp", arm = "small", values.test_accuracy = [%s, 0.0123] }]
"""


def read_csv(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def get_tables(study):
    tables = [block for block in build_report(study) if isinstance(block, Table)]
    return [[dict(zip(table.header, row, strict=True)) for row in table.rows] for table in tables]


def test_default_report_has_a_table_figures_and_exports(cli, write_study):
    path = write_study("[arms]\nsmall = {}\nlarge = { batch_size = 80 }", header="")
    result = cli("study", path, "--seeds", "3,5", "--epochs", 1, "--json").json
    page = Path(result["report"]).read_text(encoding="utf-8")
    assert page.count("<svg") == 2
    # The title, the table and each figure state their provenance.
    assert page.count(f"Seeds 3, 5; 1 epoch; {html.escape(result['rows'][0]['runs'][0]['device'])}") >= 4
    assert page.count("Shortened to 1 epoch from 2.") >= 4
    runs = read_csv(result["runs_csv"])
    assert [(line["arm"], line["seed"], line["steps"]) for line in runs] == [
        ("small", "3", "10"),
        ("small", "5", "10"),
        ("large", "3", "2"),
        ("large", "5", "2"),
    ]
    mean = next(line["mean"] for line in read_csv(result["summary_csv"]) if line["quantity"] == "test_accuracy")
    assert float(mean) == pytest.approx(sum(float(line["test_accuracy"]) for line in runs[:2]) / 2)
    rebuilt = cli("report", "bigbatch-out", "--out", "again", "--json").json
    assert rebuilt["rows"] == result["rows"]
    assert "4 runs, 2 of them done" in cli("study", path, "--seeds", "3,4", "--epochs", 1, "--dry-run").out


def test_published_values_are_displayed_and_do_not_affect_results(write_study, run_study_file, tmp_path):
    path = write_study(
        "[arms]\nsmall = {}\nlarge = { batch_size = 80 }", header='source = "source.toml"\nseeds = 1\npoints = 0'
    )
    studies = []
    for accuracy in 0.9, 0.1:
        (tmp_path / "source.toml").write_text(SOURCE % accuracy)
        studies.append(run_study_file(path, out=str(accuracy)))
    (first,), (second,) = map(get_tables, studies)
    assert [row.pop("Published") for row in first + second] == ["90.00 ± 1.23%", "-", "10.00 ± 1.23%", "-"]
    assert first == second


def test_a_diverged_run_is_shown_as_diverged(write_study, run_study_file):
    study = run_study_file(
        write_study("""
        [arms.stable]
        [arms.unstable]
        optimizer = "sgd"
        sweep.optimizer.lr = [0.1, 1e30]
        [measure.distance]
        [[tables]]
        columns = ["score", "distance"]
        against = "stable"
        """)
    )
    (rows,) = get_tables(study)
    assert rows[2] == rows[2] | {"Seeds": "2 (2 diverged)", "Test accuracy": "diverged", "Distance": "diverged"}
    assert [bool(row["Gain on stable"]) for row in rows] == [False, True, False]
    assert "diverged" in [text.get_text() for text in study.plot().legends[0].get_texts()]
    assert type(study).model_validate(study.to_dict()).rows[2].diverged_count == 2


def test_every_figure_kind_draws_results_on_labeled_axes(write_study, run_study_file):
    study = run_study_file(
        write_study("""
        [arms]
        small = {}
        large = { batch_size = 80 }
        warm = { like = "large", start_from = "small", sweep.start_at = [0, 1] }
        kinds.sweep.schedule = ["linear", { name = "step", factor = 0.5 }]
        [measure]
        distance.along = 2
        path = { between = ["small", "large"], points = 4 }
        """),
        seeds=1,
    )
    warm, kinds, _, trajectory, path = figures = [
        block.draw() for block in build_report(study) if isinstance(block, LazyFigure)
    ]
    assert all(axes.get_ylabel() and figure.axes[0].get_xlabel() for figure in figures for axes in figure.axes)

    def get_line_data(axes):
        return [line.get_xydata().tolist() for line in axes.get_lines()]

    small, large, from_start, from_end = (row.runs[0] for row in study.rows[:4])
    assert [[0, 100 * from_start.values["score"]], [2, 100 * from_end.values["score"]]] in get_line_data(warm.axes[0])
    assert [label.get_text() for label in kinds.axes[0].get_xticklabels()] == ["linear", "step factor=0.5"]
    assert [[point["epoch"], point["distance"]] for point in small.trail] in get_line_data(trajectory.axes[0])
    assert [*map(list, zip(range(-1, 3), large.paths["path"]["train_loss"], strict=True))] in get_line_data(
        path.axes[0]
    )


def test_arm_names_are_escaped(cli, write_study, tmp_path):
    names = ["<script>x</script>", "=1+1", r"$\frac$", "_under", "../up", "\x1b[31m[bold]red"]
    arms = "\n".join(f'"{name}" = {{}}'.replace("\\", "\\\\").replace("\x1b", "\\u001b") for name in names)
    outcome = cli("study", write_study(f"[arms]\n{arms}", header='title = "<b>"\nseeds = 1\npoints = 2'))
    directory = tmp_path / "bigbatch-out" / "reports" / "study"
    page = (directory / "report.html").read_text(encoding="utf-8")
    assert not any(tag in page for tag in ("<script>", "<b>"))
    curves = page[page.rindex("<svg") : page.rindex("</svg>")]
    assert all(html.escape(name) in curves for name in names[:5])
    assert ("\x1b" in outcome.out + outcome.err, "[bold]red" in outcome.out) == (False, True)
    assert [line["arm"] for line in read_csv(directory / "runs.csv")][:3] == [names[0], "'=1+1", names[2]]
    assert len(list((directory / "results").iterdir())) == len(names)


def test_unresolved_noise_scale_is_not_reported_as_a_number(cli, write_study):
    arms = '[arms]\nsmall = {}\nlarge = { batch_size = 80 }\n[[tables]]\ncolumns = ["noise_scale"]\nagainst = "small"\n'
    one_group = "[objective]\nbatchnorm_group = 160\n[measure.noise_scale]\nalong = 2\n"
    path = write_study(arms + one_group, header="seeds = 1\npoints = 2")
    path.write_text(path.read_text().replace('"mlp"', '"f1"').replace("hidden = 8, depth = 1", "width = 0.02"))
    result = cli("study", path, "--json").json
    assert [row["runs"][0]["unresolved"] for row in result["rows"]] == [["noise_scale"]] * 2
    assert not result["contrasts"]
    assert not any("noise_scale" in point for point in result["rows"][0]["runs"][0]["trail"])
    assert Path(result["report"]).read_text(encoding="utf-8").count(">not resolved<") == 2
    assert [line["noise_scale"] for line in read_csv(result["runs_csv"])] == ["not resolved"] * 2


def test_files_with_the_same_name_get_distinct_report_directories(write_study, tmp_path):
    paths = [write_study(), write_study(name="keskar-gap"), built_in("keskar-gap")]
    for directory in "pq":
        (tmp_path / directory).mkdir()
        paths.append(write_study(name=f"{directory}/study"))
    directory_names = [load_study(path).get_report_directory(tmp_path / "out").name for path in paths]
    assert (len(set(directory_names)), directory_names[0], directory_names[2]) == (5, "study", "keskar-gap")


def test_against_requires_a_unique_reference_row(write_study):
    arms = '[arms.plain]\n[arms.swept.sweep]\nbatch_size = [8, 32]\n[[tables]]\ncolumns = ["score"]\n'
    load_study(write_study(arms + 'against = "plain"'))
    with pytest.raises(BigbatchError, match="a row for each batch_size, which 'plain' does not sweep"):
        load_study(write_study(arms + 'against = "swept"'))
