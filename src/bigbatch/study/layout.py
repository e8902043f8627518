"""The configuration of a study report's tables and figures."""

from typing import Literal

from pydantic import Field

from bigbatch.core.spec import Names, Spec

RUN_QUANTITIES = {
    "batch_size": "Batch size",
    "final_batch_size": "Final batch size",
    "lr": "Learning rate",
    "epochs": "Epochs",
    "steps": "Updates",
    "examples": "Examples seen",
    "seconds": "Seconds of training",
    "weight_norm": "Weight norm",
    "start_epoch": "Epochs of warm start",
    "best_test_accuracy": "Best test accuracy (chosen on test data)",
    "batch_statistics_accuracy": "Test accuracy with batch statistics",
}
"""Titles of the quantities that a run can have, in addition to its metrics and measurements."""

TRAJECTORY_QUANTITIES = {"epoch": "Epochs", "examples": "Examples seen", "measured_loss": "Training loss"}
"""Titles of the quantities that every point of a trajectory has."""


class _Layout(Spec):
    title: str = ""
    note: str = ""
    arms: Names = ()
    """Empty means all arms."""

    def includes_arm(self, arm: str) -> bool:
        return not self.arms or arm in self.arms


class TableLayout(_Layout):
    """One row per arm. `against` names a reference arm, and adds each row's difference from it or ratio to it."""

    columns: Names = Field(min_length=1)
    against: str | None = None


class FigureLayout(_Layout):
    """A panel for each task and each quantity in `y`.

    - `arms`: each arm's mean and its seeds, side by side.
    - `sweep`: against `x`, which is a swept key or another quantity.
    - `curves`: learning curves, against `epoch`, `examples` or `step`.
    - `trajectory`: what was measured along each run, against `x`.
    - `path`: loss and accuracy on the paths that `y` names.
    """

    kind: Literal["arms", "sweep", "curves", "trajectory", "path"]
    x: str | None = None
    y: Names = Field(("score",), min_length=1)
