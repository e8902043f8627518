"""The specification of a run (`Job`) and its outcome (`Run`)."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bigbatch.core.errors import BigbatchError
from bigbatch.core.recipe import Recipe
from bigbatch.core.task import Task
from bigbatch.methods import adapt_model
from bigbatch.runtime.device import resolve_device
from bigbatch.runtime.tuning import Speed
from bigbatch.store import CurvePoint, Result, RunDirectory
from bigbatch.store.tensors import StateDict, copy_to_cpu
from bigbatch.training.prepared_task import PreparedTask


@dataclass(frozen=True, eq=False)
class Job:
    """One run to train.

    Attributes:
        init: Returns initial weights that replace the factory's.
        point_count: The number of learning curve points, or 0 for none. By default one per epoch, from 10 to 100.
        minimal_evaluation: Record only batch losses in the curves, and compute the final training metrics on a sample.
        snapshots: Fractions of the run, from 0 to 1, at which to save the weights.
        pruning_callback: Called with the history at each curve point. Returning True ends the run as `abandoned`.
        tensorboard: Also write TensorBoard logs in the run directory.
    """

    task: Task
    recipe: Recipe
    seed: int = 0
    _: KW_ONLY
    init: Callable[[], Mapping[str, Tensor]] | None = None
    point_count: int | None = None
    minimal_evaluation: bool = False
    snapshots: tuple[float, ...] = ()
    pruning_callback: Callable[[Sequence[CurvePoint]], bool] | None = None
    speed: Speed = field(default_factory=Speed)
    tensorboard: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "seed", operator.index(self.seed))  # NumPy's integers hash differently
        if not 0 <= self.seed < 2**63:
            raise BigbatchError(f"seed = {self.seed} is out of range. Use an integer from 0 to 2**63 - 1.")
        if not all(0 <= fraction <= 1 for fraction in self.snapshots):
            raise BigbatchError(f"snapshots = {list(self.snapshots)} is out of range. Use fractions from 0 to 1.")

    def build_initial_model(self, prepared: PreparedTask) -> nn.Module:
        return prepared.build_model(self.seed, self.init() if self.init else None)


class InMemoryTensorStore:
    """Holds the tensors of a run that has no directory."""

    def __init__(self) -> None:
        self._state_dicts: dict[str, StateDict] = {}

    def save_tensors(self, name: str, tensors: Mapping[str, Any]) -> None:
        self._state_dicts[name] = copy_to_cpu(tensors)

    def load_tensors(self, name: str) -> StateDict:
        if name not in self._state_dicts:
            raise BigbatchError(f"the run did not save {name}. Request it with snapshots= when training.")
        return self._state_dicts[name]

    def acquire_lock(self, *, wait: bool = True) -> AbstractContextManager[None]:
        return nullcontext()


type RunStorage = RunDirectory | InMemoryTensorStore


def get_snapshot_name(fraction: float) -> str:
    return f"snapshots/{fraction:.6f}"


@dataclass(frozen=True, eq=False)
class Run:
    """A completed run. Its models are built on first access."""

    result: Result
    storage: RunStorage = field(repr=False)
    prepared_task: PreparedTask = field(repr=False)
    _layer_types: list[str] = field(default_factory=list, init=False, repr=False)

    @classmethod
    def open(cls, folder: str | Path, task: Task, *, device: str | torch.device | None = None) -> Run:
        """Open a stored run of `task` from its run directory."""
        directory = RunDirectory.open(folder)
        return cls(directory.read_result(), directory, PreparedTask.from_task(task, resolve_device(device)))

    @cached_property
    def model(self) -> nn.Module:
        """The final model, as it was evaluated: a plain module in evaluation mode."""
        return self._load_model("weights")

    def initial_model(self) -> nn.Module:
        return self._load_model("initial")

    def snapshot(self, share: float) -> nn.Module:
        """Return the model at one of the fractions in `snapshots`, or the final model if the run ended earlier."""
        return self._load_model(get_snapshot_name(share))

    def second_moments(self) -> StateDict:
        """Return the final bias-corrected second moments by parameter name. Empty if the optimizer keeps none."""
        return self.storage.load_tensors("moments")

    @property
    def metrics(self) -> dict[str, float]:
        return self.result.metrics

    @property
    def history(self) -> tuple[CurvePoint, ...]:
        return self.result.history

    @property
    def recipe(self) -> Recipe:
        return self.result.recipe

    @property
    def diverged(self) -> bool:
        return self.result.status == "diverged"

    @property
    def score(self) -> float:
        """The task's score on its test split. NaN if the run diverged."""
        return self.metrics.get(self.result.score, math.nan)

    @property
    def directory(self) -> Path | None:
        return self.storage.path if isinstance(self.storage, RunDirectory) else None

    def _load_model(self, name: str) -> nn.Module:
        model = self.prepared_task.build_model(self.result.seed, self.storage.load_tensors(name))
        adapt_model(self.recipe, model)
        layer_types = [type(layer).__qualname__ for layer in model.modules()]
        self._layer_types[:] = self._layer_types or layer_types
        if layer_types != self._layer_types:
            raise BigbatchError(
                "the model factory now builds other layers than this run trained. If it reads a loop variable, bind "
                "that with functools.partial."
            )
        return model.eval()

    def _repr_html_(self) -> str | None:
        return self.result._repr_html_()
