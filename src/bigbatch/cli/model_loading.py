"""Loads the models to measure from run directories, checkpoints or `save_pretrained` directories."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field

from bigbatch.core.errors import BigbatchError
from bigbatch.core.spec import Spec, merge_tables
from bigbatch.data.sources import is_table
from bigbatch.data.splits import Splits
from bigbatch.measure import ObjectiveOptions
from bigbatch.measure.checkpoints import find_weights_file
from bigbatch.measure.comparison import MeasurementTarget
from bigbatch.measure.weights import load_matching_weights
from bigbatch.runtime.device import resolve_device
from bigbatch.store import RunDirectory
from bigbatch.store.format import CorruptFileError
from bigbatch.store.identity import compute_data_digest, compute_digest
from bigbatch.store.tensors import read_tensors
from bigbatch.training import Run
from bigbatch.training.measurement import measure_model, measure_run
from bigbatch.training.prepared_task import PreparedTask
from bigbatch.zoo import TaskSpec
from bigbatch.zoo.tasks import build_task_and_splits, read_splits

Table = Mapping[str, Any]


class _TaskFile(Spec):
    task: TaskSpec
    recipe: dict[str, Any] = Field(default_factory=dict)


class _LoadedTask(NamedTuple):
    prepared_task: PreparedTask
    splits: Splits | None


@dataclass
class ModelLoader:
    """A run records its task. `task_file` replaces that task, and `overrides` are applied last."""

    paths: Sequence[Path]
    setup: ObjectiveOptions
    task_file: Path | None
    overrides: Table
    data_dir: Path | None
    device: str | None
    _tasks: dict[str, _LoadedTask] = field(default_factory=dict)

    def load_targets(self) -> list[MeasurementTarget]:
        for path in self.paths:
            if not path.exists():
                raise BigbatchError(f"{path}: no such file or directory. Pass a run directory or a weights file.")
            if path.suffix.lower() == ".toml":
                raise BigbatchError(
                    f"{path} holds no weights. Run `bigbatch train` on it, and pass the directory that it prints."
                )
        directories = {path: RunDirectory.open(path) for path in self.paths if _is_run_directory(path)}
        origins = [_read_origin(path) for path in self.paths]
        are_from_runs = [path in directories or _is_run_file(path) for path in self.paths]
        default_origin = next(filter(None, origins), None)
        tasks = [
            self._load_task(origin or default_origin, is_from_run=is_from_run)
            for origin, is_from_run in zip(origins, are_from_runs, strict=True)
        ]
        self._require_same_task(tasks[0], tasks[-1], are_from_runs)
        names, targets = self._choose_names(directories), []
        for name, path, is_from_run, (task, splits) in zip(names, self.paths, are_from_runs, tasks, strict=True):
            if directory := directories.get(path):
                target = measure_run(Run(directory.read_result(), directory, task), self.setup, name=name)
                target.batch_size = directory.read_header().recipe.batch_size
            else:
                model = (
                    task.build_model(0, read_tensors(path)[0])
                    if is_from_run
                    else load_matching_weights(task.build_model(0), path)
                )
                target = measure_model(model.eval(), task, self.setup, name=name)
            target.notes += _get_split_notes(splits, is_from_run=is_from_run)
            targets.append(target)
        return targets

    def _build_spec(self, origin: Table | None, *, is_from_run: bool) -> TaskSpec:
        table = dict(origin or {})
        if self.task_file is not None:
            table = _TaskFile.from_toml_file(self.task_file).task.dump_non_defaults()
        elif "search_path" in table and self.overrides:
            table["search_path"] = [*table["search_path"], "."]
        table = merge_tables(table, self.overrides)
        if "factory" not in table and not {"model", "data"} <= table.keys():
            raise BigbatchError(
                f"{self.paths[0]} does not record its model and data. "
                "Add --task RUN.toml, or --model module:function and --data NAME."
            )
        spec = TaskSpec.from_dict(table)
        if is_table(spec) and spec.standardize is None:
            # Only a model that bigbatch trained expects standardized columns.
            return spec.replace(standardize=is_from_run and (origin or {}).get("standardize", True))
        return spec

    def _load_task(self, origin: Table | None, *, is_from_run: bool) -> _LoadedTask:
        spec = self._build_spec(origin, is_from_run=is_from_run)
        is_overridden = bool(self.task_file or self.overrides)
        reference = _read_training_splits(origin) if origin and spec.standardize and is_overridden else None
        key = compute_digest(spec.model_dump_json(), reference and (reference.features, reference.units))
        if key not in self._tasks:
            base_directory = self.task_file and self.task_file.parent
            try:
                task, splits = build_task_and_splits(
                    spec, data_dir=self.data_dir, base_directory=base_directory, reference_splits=reference
                )
            except BigbatchError as error:
                if self.task_file or " = " not in str(error):
                    raise
                hint = "--label NAME" if "label = " in str(error) else "--set 'KEY = VALUE'"
                raise BigbatchError(f"{error} On the command line, that is {hint}.") from None
            self._tasks[key] = _LoadedTask(PreparedTask.from_task(task, resolve_device(self.device)), splits)
        return self._tasks[key]

    def _require_same_task(self, first: _LoadedTask, second: _LoadedTask, are_from_runs: Sequence[bool]) -> None:
        def hash_task(prepared_task: PreparedTask) -> str:
            data = {
                name: compute_data_digest(split, prepared_task.dtype) for name, split in prepared_task.splits.items()
            }
            return compute_digest(data, vars(prepared_task.loss))

        if first is second or hash_task(first.prepared_task) == hash_task(second.prepared_task):
            return
        are_tables = all(task.splits and task.splits.features for task in (first, second))
        if are_tables and are_from_runs[0] != are_from_runs[1]:
            raise BigbatchError(
                f"{self.paths[are_from_runs.index(True)]} was trained on standardized columns, "
                f"but {self.paths[are_from_runs.index(False)]} may not have been. "
                "If it was, add --set 'standardize = true'. "
                "Otherwise their weights cannot be compared: measure each separately."
            )
        # Models trained on different tables expect different standardization, so no single task fits both.
        remedy = "" if are_tables and self.task_file else ", or add --task RUN.toml to compare both on one task"
        raise BigbatchError(
            f"{self.paths[0]} and {self.paths[1]} were trained on different data, or with different losses. "
            f"Measure each separately{remedy}."
        )

    def _choose_names(self, directories: Mapping[Path, RunDirectory]) -> list[str]:
        """Choose the shortest names that are unique."""

        def list_candidates(index: int, path: Path) -> list[str]:
            if path not in directories:
                return [path.name or path.resolve().name, str(path), str(path), f"{path} ({index + 1})"]
            header = directories[path].read_header()
            batch = f"batch {header.recipe.batch_size}"
            return [batch, f"{batch}, seed {header.seed}", f"{batch}, {path.resolve().name}", f"{batch} ({index + 1})"]

        candidates = zip(*(list_candidates(index, path) for index, path in enumerate(self.paths)), strict=True)
        return list(next(names for names in candidates if len(set(names)) == len(names)))


def _is_run_directory(path: Path) -> bool:
    return path.is_dir() and find_weights_file(path) is None


def _is_run_file(file: Path) -> bool:
    """Whether a run wrote this file, as shown by its embedded checksum."""
    with suppress(CorruptFileError):
        return bool(read_tensors(file))
    return False


def _read_origin(path: Path) -> Table | None:
    """Read the `[task]` table of a run, given its directory or one of its files."""
    if _is_run_directory(path):
        return RunDirectory(path).read_header().origin
    directory = next((parent for parent in map(RunDirectory, path.resolve().parents[:2]) if parent.is_started()), None)
    return directory.read_header().origin if directory and _is_run_file(path) else None


def _read_training_splits(origin: Table) -> Splits | None:
    """Read the table whose column statistics the run's model expects. None if its files have moved."""
    spec = TaskSpec.from_dict(origin)
    files_exist = all(Path(file).exists() for file in (spec.data, spec.test_data) if file)
    return read_splits(spec) if is_table(spec) and spec.standardize is not False and files_exist else None


def _get_split_notes(splits: Splits | None, *, is_from_run: bool) -> tuple[str, ...]:
    if splits is None or not splits.note:
        return ()
    warning = "Weights trained elsewhere may have seen those rows. To name others, add --set 'test_data = \"FILE\"'."
    return (splits.note, warning) if splits.is_random_split and not is_from_run else (splits.note,)
