"""`bigbatch study` and `bigbatch reproduce`."""

import json
import re
from functools import partial
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from bigbatch.cli.options import DEFAULT_OUT, DataDir, Device, Fresh, Json, Out
from bigbatch.cli.output import emit_result, enter_command_context
from bigbatch.core.errors import BigbatchError

Quick = Annotated[bool, Option("--quick", help="Apply the file's [quick] table: a smoke test, not a reproduction.")]
Epochs = Annotated[float | None, Option(metavar="N", help="The length of a run. The report says that it was changed.")]
Settings = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="A line of TOML that overrides the file.")
]
Seeds = Annotated[str | None, Option(metavar="N|A,B", help="The number of seeds, or a list, such as 3,4 or 7,.")]
Download = Annotated[bool | None, Option(help="Download missing data. --quick does so only if it has no data.")]


def run_study_file(
    file: Annotated[Path, Argument(metavar="STUDY.toml", help="A file of arms, sweeps, seeds and measurements.")],
    quick: Quick = False,
    dry_run: Annotated[bool, Option("--dry-run", help="List the runs and estimate their time.")] = False,
    networks: Annotated[list[str] | None, Option(metavar="A,B", help="Only these tasks, by name or by model.")] = None,
    seeds: Seeds = None,
    epochs: Epochs = None,
    settings: Settings = None,
    results: Annotated[Path | None, Option(metavar="DIR", help="The directory of per-run result files.")] = None,
    download: Download = None,
    train: Annotated[bool, Option(help="--no-train only reports the existing result files.")] = True,
    out: Out = DEFAULT_OUT,
    data_dir: DataDir = None,
    device: Device = None,
    fresh: Fresh = False,
    as_json: Json = False,
) -> None:
    """Run a study file and write its report. Stored runs are reused, and an interrupted study resumes."""
    from bigbatch.report.study_export import export_csv
    from bigbatch.runtime.distributed import is_global_rank_zero
    from bigbatch.study import StudyResult, estimate_study, load_study, run_study

    tasks = [name.strip() for names in networks or () for name in names.split(",") if name.strip()]
    study = load_study(
        file, quick=quick, networks=tasks, seeds=_parse_seeds(seeds), epochs=epochs, settings=settings or ()
    )
    with enter_command_context():
        run = estimate_study if dry_run else partial(run_study, train=train)
        result = run(study, out=out, results=results, data_dir=data_dir, device=device, download=download, fresh=fresh)
    if not isinstance(result, StudyResult):
        emit_result(result, as_json=as_json)
    elif is_global_rank_zero():
        directory = study.get_report_directory(out).resolve()
        exports = {f"{name}_csv": path for name, path in export_csv(result, directory).items()}
        emit_result(result, as_json=as_json, report_directory=directory, **exports)


def reproduce_study(
    name: Annotated[str | None, Argument(metavar="NAME", help="A built-in study. Omit it to list them.")] = None,
    print_file: Annotated[bool, Option("--print", help="Print the study's file, for editing.")] = False,
    **options: Any,
) -> None:
    """Run a built-in study, such as keskar-gap or bc-large-batch, and compare it with the published results."""
    from bigbatch.study import built_in, list_built_in_studies
    from bigbatch.study.file import StudyFile

    as_json = options["as_json"]
    if name is None:
        titles = {name: StudyFile.from_toml_file(path).title for name, path in list_built_in_studies().items()}
        print(json.dumps(titles) if as_json else "\n".join(f"{name:20}{title}" for name, title in titles.items()))
    elif print_file:
        text = built_in(name).read_text(encoding="utf-8")
        print(json.dumps({"file": text}) if as_json else text.rstrip())
    else:
        run_study_file(built_in(name), **options)


# Typer reads a command's options from its signature, so expand `**options` to those of `run_study_file`.
*_own_options, _ = signature(reproduce_study).parameters.values()
_, *_study_options = signature(run_study_file).parameters.values()
reproduce_study.__signature__ = Signature(_own_options + _study_options)  # type: ignore[attr-defined]


def _parse_seeds(text: str | None) -> int | list[int] | None:
    if text is None:
        return None
    if not re.fullmatch(r" *[0-9]{1,18} *(, *[0-9]{1,18} *)*,?", text):
        raise BigbatchError(f"--seeds {text!r} is neither a count nor a list. Write 5, or 0,1,2.")
    return [int(seed) for seed in text.split(",") if seed] if "," in text else int(text)
