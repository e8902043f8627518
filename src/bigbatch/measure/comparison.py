"""Runs several measurements on one model, or compares two models."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Self

import torch
from pydantic import SerializeAsAny, model_validator
from torch import nn

from bigbatch.core.errors import BigbatchError
from bigbatch.core.forward import unwrap_model
from bigbatch.core.record import Record
from bigbatch.measure.gap import GapDiagnosis, diagnose_metrics
from bigbatch.measure.objective import Objective
from bigbatch.measure.requests import InputName, ObjectiveOptions, Request, parse_request
from bigbatch.measure.result import require_finite
from bigbatch.measure.vectors import compute_norm
from bigbatch.measure.weights import Weights, match_weights
from bigbatch.runtime.progress import show_progress

DEFAULT_COMPARISON_REQUESTS = ("sharpness", "adaptive_sharpness", "path")
DEFAULT_PROFILE_REQUESTS = ("sharpness", "adaptive_sharpness", "eigenvalues", "noise_scale")


class Finding(Record):
    """A measurement and its result."""

    request: Request
    result: SerializeAsAny[Record]

    @model_validator(mode="before")
    @classmethod
    def _parse_result(cls, table: Any) -> Any:
        if isinstance(table, Mapping) and isinstance(table.get("result"), Mapping):
            return {**table, "result": parse_request(table.get("request", {})).record.model_validate(table["result"])}
        return table


class Profile(Record):
    """One model's evaluation-mode `metrics`, such as `test_accuracy`, and its findings unless it diverged."""

    name: str
    metrics: dict[str, float]
    weight_norm: float
    diverged: bool
    findings: tuple[Finding, ...]
    notes: tuple[str, ...] = ()
    """Notes on how the data was preprocessed and split."""

    def __contains__(self, name: str) -> bool:
        return any(finding.request.name == name for finding in self.findings)

    def __getitem__(self, name: str) -> Any:
        """The result of the first measurement of that name."""
        if name not in self:
            raise KeyError(name)
        return next(finding.result for finding in self.findings if finding.request.name == name)


class Comparison(Record):
    """
    Attributes:
        accuracy_gap: The first model's accuracy minus the second's, on the test data if there is any.
        between: The measurements that involve both models, such as the path.
        diagnosis: Whether the large-batch model is undertrained or generalizes worse. That model is the second,
            unless both are runs and the first has the larger batch.
    """

    models: tuple[Profile, Profile]
    accuracy_gap: float | None
    between: tuple[Finding, ...]
    diagnosis: GapDiagnosis | None = None

    @property
    def path(self) -> Any:
        return next((finding.result for finding in self.between if finding.request.name == "path"), None)


ResultCache = Callable[[Mapping[str, Any], type[Record], Callable[[], Record]], Record]


@dataclass(eq=False)
class MeasurementTarget:
    """A model to measure, with its data and optional inputs.

    Attributes:
        build_objective: Creates an Objective of the model and its training data, with the given options.
        input_loaders: Loaders of the optional inputs `initial` and `adam`.
        compute_metrics: Evaluates the model, for a task with custom metrics.
        result_cache: Returns the result cached under a key, computing it on a miss.
        identity: Identifies this model in the cache keys of two-model measurements.
        batch_size: The batch size that the model was trained with, if it is known.
    """

    name: str
    model: nn.Module
    build_objective: Callable[[ObjectiveOptions], Objective]
    options: ObjectiveOptions
    test: Any = None
    input_loaders: dict[InputName, Callable[[], Any]] = field(default_factory=dict)
    compute_metrics: Callable[[], Mapping[str, float]] | None = None
    result_cache: ResultCache | None = None
    identity: str = ""
    notes: tuple[str, ...] = ()
    batch_size: int | None = None

    @cached_property
    def objective(self) -> Objective:
        return self.build_objective(self.options)

    @cached_property
    def metrics(self) -> dict[str, float]:
        return dict((self.compute_metrics or self._compute_metrics)())

    def run_request(self, request: Request, other: Self | None = None) -> Finding:
        def compute_result() -> Record:
            inputs = {name: self.input_loaders[name]() for name in request.input_names if name in self.input_loaders}
            return request.run_measurement(
                self.objective, **{"test": self.test, "other": other and other.model, **inputs}
            )

        key = request.get_cache_key(self.options) | ({"other": other.identity} if other else {})
        result = self.result_cache(key, request.record, compute_result) if self.result_cache else compute_result()
        return Finding(request=request, result=result)

    def compute_profile(self, requests: Sequence[Request]) -> Profile:
        self.validate_requests(requests)
        diverged = not math.isfinite(self.metrics["train_loss"])
        findings = []
        with show_progress(f"Measuring {self.name}", len(requests)) as advance:
            for request in () if diverged else requests:
                findings.append(self.run_request(request))
                advance(1)
        norms = (compute_norm(p.detach().flatten().float()) for p in self.model.parameters() if p.requires_grad)
        return Profile(
            name=self.name,
            metrics=self.metrics,
            weight_norm=math.hypot(*norms),
            diverged=diverged,
            findings=tuple(findings),
            notes=self.notes,
        )

    def validate_requests(self, requests: Iterable[Request], *other_inputs: InputName) -> None:
        """Raise if a request lacks an input, before any measurement runs."""
        for request in requests:
            request.require_inputs({*self.input_loaders, *other_inputs})

    def _compute_metrics(self) -> dict[str, float]:
        train = self.build_objective(ObjectiveOptions(batchnorm="running", seed=self.options.seed))
        objectives = {"train": train} | ({} if self.test is None else {"test": train.on(self.test)})
        metrics = {}
        for split, objective in objectives.items():
            loss, accuracy = objective.scores([lambda: (train.weights, {})])
            metrics[f"{split}_loss"] = float(loss[0]) if split == "test" else require_finite(float(loss[0]))
            if accuracy is not None:
                metrics[f"{split}_accuracy"] = float(accuracy[0])
        return metrics


def compare(
    small: nn.Module,
    large: nn.Module,
    *,
    train: Any,
    test: Any = None,
    criterion: Callable[..., Any] | None = None,
    loss: Any = None,
    measurements: Iterable[str | Mapping[str, Any]] = DEFAULT_COMPARISON_REQUESTS,
    names: tuple[str, str] = ("small batch", "large batch"),
    initial: Weights | None = None,
    adam: tuple[Any, Any] | None = None,
    batchnorm: Literal["batch", "running"] = "batch",
    batchnorm_group: int | None = None,
    sample: int | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
) -> Comparison:
    """Compare two models of the same architecture: their accuracy, their sharpness, and the path between them.

    The result's `diagnosis` says whether `large` is undertrained or generalizes worse.

    Args:
        measurements: Names, or tables such as `{"name": "eigenvalues", "k": 5}`.
        initial: The initial weights of both models, for `distance` and `plane`.
        adam: Each model's optimizer, for measurements with `adam` set.

    The other options are those of `Objective`.

    Example:
        >>> data = torch.randn(100, 4), torch.randint(3, (100,))
        >>> comparison = compare(nn.Linear(4, 3), nn.Linear(4, 3), train=data)
        >>> comparison.models[0]["sharpness"].value > 0
        True
    """
    setup = ObjectiveOptions.from_dict(
        {"batchnorm": batchnorm, "batchnorm_group": batchnorm_group, "sample": sample, "seed": seed}
    )
    if len(names) != 2:
        raise BigbatchError(f"names = {names!r}: expected 2 names, one per model.")

    def create_target(name: str, model: nn.Module, optimizer: Any) -> MeasurementTarget:
        def build_objective(setup: ObjectiveOptions) -> Objective:
            return setup.build_objective(model, train, criterion, loss=loss, device=device)

        extras: dict[InputName, Callable[[], Any]] = {"initial": lambda: initial, "adam": lambda: optimizer}
        extras = {key: load for key, load in extras.items() if load() is not None}
        return MeasurementTarget(name, model, build_objective, setup, test, extras)

    first, second = map(create_target, names, (small, large), adam or (None, None))
    if isinstance(measurements, str | Mapping):
        measurements = [measurements]
    return compare_targets(first, second, list(map(parse_request, measurements)))


def compare_targets(first: MeasurementTarget, second: MeasurementTarget, requests: Sequence[Request]) -> Comparison:
    joint_requests = [request for request in requests if "other" in request.input_names]
    single_requests = [request for request in requests if request not in joint_requests]
    first.validate_requests(requests, "other")
    second.validate_requests(single_requests)
    if joint_requests:
        match_weights(second.model, unwrap_model(first.model))
    profiles = first.compute_profile(single_requests), second.compute_profile(single_requests)
    has_diverged = any(profile.diverged for profile in profiles)
    between = [] if has_diverged else [first.run_request(request, second) for request in joint_requests]
    keys = [key for key in ("test_accuracy", "train_accuracy") if key in first.metrics and key in second.metrics]
    gap = first.metrics[keys[0]] - second.metrics[keys[0]] if keys else None
    is_reversed = first.batch_size and second.batch_size and first.batch_size > second.batch_size
    small, large = profiles[::-1] if is_reversed else profiles
    diagnosis = diagnose_metrics(small.metrics, large.metrics, large.name)
    return Comparison(models=profiles, accuracy_gap=gap, between=tuple(between), diagnosis=diagnosis)
