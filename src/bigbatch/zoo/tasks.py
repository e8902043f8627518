"""Build a Task from a `[task]` table."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from bigbatch.core.errors import BigbatchError, make_unknown_name_error
from bigbatch.core.recipe import Recipe
from bigbatch.core.seeding import use_seed
from bigbatch.core.task import Task
from bigbatch.data.sources import BUILT_IN, load
from bigbatch.data.splits import Splits
from bigbatch.runtime.progress import log_message
from bigbatch.zoo.criteria import CRITERIA, DEFAULT_CRITERION, IMPLIED_KIND, METRICS, in_units
from bigbatch.zoo.references import resolve_reference
from bigbatch.zoo.sizing import infer_dimensions, make_network_factory
from bigbatch.zoo.spec import RunFile, TaskSpec


def load_run_file(path: str | Path, *, data_dir: str | Path | None = None) -> tuple[Task, Recipe]:
    """Return the Task and the Recipe of a run file."""
    run_file = RunFile.from_toml_file(path)
    return build_task(run_file.task, data_dir=data_dir, base_directory=Path(path).parent), run_file.recipe


def build_task(
    spec: TaskSpec, *, data_dir: str | Path | None = None, base_directory: Path | None = None, download: bool = True
) -> Task:
    """Build the Task that `spec` describes. Its `origin` rebuilds it from any working directory.

    Args:
        data_dir: The directory of built-in datasets. Overrides `spec.data_dir` and `BIGBATCH_DATA`.
        base_directory: Relative paths and modules are resolved here first, then in the working directory.
        download: Whether to download a missing built-in dataset.

    Raises:
        DataUnavailable: A built-in dataset is missing and was not downloaded.
    """
    return build_task_and_splits(spec, data_dir=data_dir, base_directory=base_directory, download=download)[0]


def build_task_and_splits(
    spec: TaskSpec,
    *,
    data_dir: str | Path | None = None,
    base_directory: Path | None = None,
    download: bool = True,
    reference_splits: Splits | None = None,
) -> tuple[Task, Splits | None]:
    """Like `build_task`, but also return the Splits (None for a `factory`), rescaled to match `reference_splits`."""
    spec = resolve_paths(spec, data_dir, base_directory)
    origin = spec.dump_non_defaults()
    if spec.factory is not None:
        return dataclasses.replace(_build_from_factory(spec, spec.factory), origin=origin), None
    scoring = _resolve_scoring(spec)  # before the data, which may be slow to read
    model, data = str(spec.model), str(spec.data)
    custom_model = _import_callable(spec, model) if ":" in model else None
    splits = read_splits(spec, download=download)
    if reference_splits is not None:
        splits = splits.rescale_to_match(reference_splits)
    if splits.note:
        log_message(splits.note)
    if custom_model:
        factory = _make_custom_factory(spec, custom_model, splits)
    else:
        factory = make_network_factory(model, spec.model_args, splits, binary=spec.is_binary)
    task = Task(
        factory,
        splits.train,
        splits.test,
        validation=splits.validation,
        name=spec.name or f"{model} on {Path(data).name}",
        origin=origin,
        auto_bfloat16=data in BUILT_IN and not spec.search_path,  # `search_path` is set if there is any user code
        **_adapt_scoring(scoring, spec, splits),
    )
    return task, splits


def read_splits(spec: TaskSpec, *, download: bool = True) -> Splits:
    """Load the data of a `spec` whose paths are absolute, such as a Task's `origin`."""
    spec = spec.model_copy(update={"kind": spec.kind or IMPLIED_KIND.get(spec.criterion or spec.loss or "")})
    data = str(spec.data)
    return load(spec, download=download, function=partial(_call_reference, spec, data) if _is_reference(data) else None)


def _is_reference(text: str) -> bool:
    """Whether `text` is `module:function` rather than a name or a path."""
    return ":" in text and not set(text) & set("/\\")


def resolve_paths(spec: TaskSpec, data_dir: str | Path | None, base_directory: Path | None) -> TaskSpec:
    """Return a copy of `spec` with absolute paths."""
    directories = list(dict.fromkeys(path.resolve() for path in (base_directory, Path.cwd()) if path is not None))

    def make_absolute(text: str) -> str:
        candidates = [directory / Path(text).expanduser() for directory in directories]
        # Do not resolve symlinks: a cache's link target may lack the suffix that identifies the format.
        return os.path.normpath(next(filter(os.path.lexists, candidates), candidates[0]))

    paths = {"test_data": spec.test_data, "data_dir": spec.data_dir}
    changes: dict[str, Any] = {key: make_absolute(path) for key, path in paths.items() if path}
    if spec.data in BUILT_IN and data_dir is not None:
        changes["data_dir"] = str(Path(data_dir).expanduser().resolve())
    if spec.data is not None and spec.data not in BUILT_IN and not _is_reference(spec.data):
        changes["data"] = make_absolute(spec.data)
    values = (spec.model, spec.data, spec.factory, spec.criterion, spec.loss, *spec.metrics.values())
    if any(_is_reference(text) for text in values if text):
        changes["search_path"] = tuple(map(make_absolute, spec.search_path)) or tuple(map(str, directories))
    return spec.model_copy(update=changes)


def _import_callable(spec: TaskSpec, reference: str) -> Any:
    package = reference.partition(":")[0].partition(".")[0]
    directories = [Path(directory) for directory in spec.search_path]
    containing = [path for path in directories if (path / f"{package}.py").is_file() or (path / package).is_dir()]
    function = resolve_reference(reference, base_directory=next(iter(containing + directories), None))
    if not callable(function):
        raise BigbatchError(f"{reference!r} must be callable; got {type(function).__name__}.")
    return function


def _bind_arguments(reference: str, function: Callable[..., Any], arguments: Mapping[str, Any], hint: str) -> Any:
    """Bind `arguments` up front, to distinguish a configuration error from a TypeError inside `function`."""
    try:
        inspect.signature(function).bind(**arguments)
    except TypeError as error:
        raise BigbatchError(f"{reference!r} cannot be called: {error}. {hint}") from None
    return partial(function, **arguments) if arguments else function


def _call_reference(spec: TaskSpec, reference: str) -> Any:
    function = _bind_arguments(reference, _import_callable(spec, reference), {}, "It must require no arguments.")
    with use_seed(spec.data_seed):  # so that a random split is the same when the run is resumed or measured
        return function()


def _make_custom_factory(spec: TaskSpec, function: Callable[..., Any], splits: Splits) -> Callable[[], nn.Module]:
    if isinstance(function, nn.Module):
        raise BigbatchError(f"{spec.model!r} is a module instance. Expected a function that builds one per seed.")
    parameters = inspect.signature(function).parameters
    required = {name for name, parameter in parameters.items() if parameter.default is parameter.empty}
    missing = [key for key in ("shape", "outputs") if key in required and key not in spec.model_args]
    inferred = infer_dimensions(splits, binary=spec.is_binary)._asdict() if missing else {}
    arguments = {key: inferred[key] for key in missing} | spec.model_args
    return _bind_arguments(str(spec.model), function, arguments, "Make model_args match its arguments.")


def _resolve_scoring(spec: TaskSpec) -> dict[str, Any]:
    """Return the Task's keyword arguments for the loss, metrics and score."""
    scoring: dict[str, Any] = {"metrics": {}}
    for key, name in ("criterion", spec.criterion), ("loss", spec.loss):
        if name in CRITERIA:
            scoring["criterion"] = CRITERIA[name]()
        elif name is not None and ":" in name:
            function = _import_callable(spec, name)
            scoring[key] = _call_reference(spec, name) if isinstance(function, type) else function
        elif name is not None:
            raise BigbatchError(
                f'{make_unknown_name_error(key, name, CRITERIA)} For a custom one, use "module:function".'
            )
    metrics = ({spec.score: spec.score} if spec.score in METRICS else {}) | spec.metrics
    for key, name in metrics.items():
        if name in ("accuracy", "loss"):  # every run reports these
            continue
        if ":" not in name and name not in METRICS:
            raise BigbatchError(
                f'{make_unknown_name_error("metric", name, METRICS)} For a custom one, use "module:function".'
            )
        if ":" not in name and "loss" in scoring:
            raise BigbatchError(f"the metric {name!r} needs a criterion. With loss, use a metric(model, batch).")
        scoring["metrics"][key] = _import_callable(spec, name) if ":" in name else METRICS[name].function
    score = spec.score or next(iter(metrics), None)
    built_in = METRICS.get(metrics.get(score or "", ""))
    higher_is_better = spec.higher_is_better
    if built_in and higher_is_better is None:
        higher_is_better = built_in.higher_is_better
    return scoring | {"score": score, "higher_is_better": higher_is_better}


def _adapt_scoring(scoring: dict[str, Any], spec: TaskSpec, splits: Splits) -> dict[str, Any]:
    """Validate `scoring` against `splits`, and add the data-dependent criterion, metric units and score."""
    for name in spec.score, *spec.metrics.values():
        if splits.kind and name in METRICS and splits.kind not in METRICS[name].kinds:
            raise BigbatchError(
                f"the metric {name!r} is for {METRICS[name].kinds[0]}, but {spec.data!r} was read as {splits.kind}. "
                "Choose another metric, or set kind."
            )
    changes: dict[str, Any] = {}
    if splits.kind in DEFAULT_CRITERION and not (spec.criterion or spec.loss):
        changes["criterion"] = CRITERIA[DEFAULT_CRITERION[splits.kind]]()
    if splits.units and "loss" not in scoring:
        changes["metrics"] = {
            key: partial(in_units, metric, *splits.units) for key, metric in scoring["metrics"].items()
        }
    if splits.kind == "language" and not scoring["score"]:
        changes["score"] = "loss"
    return scoring | changes


def _build_from_factory(spec: TaskSpec, reference: str) -> Task:
    task = _call_reference(spec, reference)
    if not isinstance(task, Task):
        raise BigbatchError(f"{reference!r} returned a {type(task).__name__}. Return a bigbatch.Task.")
    splits = Splits(*(task.splits.get(name) for name in ("train", "test", "validation")))  # type: ignore[arg-type]
    splits = splits.subset(train_size=spec.train_size, test_size=spec.test_size, seed=spec.data_seed)
    changes = spec.model_dump(include={"name", "score", "higher_is_better"}, exclude_none=True)
    return dataclasses.replace(task, train=splits.train, test=splits.test, validation=splits.validation, **changes)
