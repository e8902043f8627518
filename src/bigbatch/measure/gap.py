"""Attributes the gap between a small-batch and a large-batch model to training or to generalization."""

import math
from collections.abc import Mapping
from typing import Literal

from bigbatch.core.record import Record

type GapCause = Literal["no gap", "undertrained", "generalizes worse", "diverged", "unknown"]

_ACCURACY_MARGIN = 0.005
_RELATIVE_LOSS_MARGIN = 0.01
_MIN_TRAIN_FRACTION = 1 / 3


class GapDiagnosis(Record):
    """Why the large-batch model scores worse. A positive gap favors the small batch.

    Attributes:
        model: The name of the large-batch model.
        metric: What the gaps measure: accuracy if both models have one, and otherwise loss.
        test_gap: None without test data.
    """

    cause: GapCause
    explanation: str
    model: str
    metric: Literal["accuracy", "loss"]
    train_gap: float | None = None
    test_gap: float | None = None


def fits_as_well(*, test_gap: float, train_gap: float, train_loss_gap: float) -> bool:
    """Near zero, losses that differ by a large factor can mean the same fit, so the training score counts too."""
    return train_loss_gap <= 0 or train_gap < _MIN_TRAIN_FRACTION * test_gap


def diagnose_metrics(small: Mapping[str, float], large: Mapping[str, float], name: str) -> GapDiagnosis:
    """Diagnose the model `name` from its metrics `large`, such as `train_loss`, and the small batch's."""
    shared = small.keys() & large.keys()
    has_accuracy = "train_accuracy" in shared and ("test_accuracy" in shared or "test_loss" not in shared)
    metric: Literal["accuracy", "loss"] = "accuracy" if has_accuracy else "loss"
    sign, spec = (1, ".2%") if has_accuracy else (-1, ".4g")
    keys = {split: key for split in ("train", "test") if (key := f"{split}_{metric}") in shared}
    gaps = {split: sign * (small[key] - large[key]) for split, key in keys.items()}

    def conclude(cause: GapCause, reason: str) -> GapDiagnosis:
        evidence = ", and ".join(
            f"its {split} {metric} is {large[key]:{spec}} against {small[key]:{spec}}" for split, key in keys.items()
        )
        explanation = f"{name} {reason}: {evidence}."
        return GapDiagnosis(
            cause=cause,
            explanation=explanation,
            model=name,
            metric=metric,
            train_gap=gaps["train"],
            test_gap=gaps.get("test"),
        )

    if not math.isfinite(large["train_loss"]):
        return conclude("diverged", "diverged")
    if not all(map(math.isfinite, [small["train_loss"], *gaps.values()])):
        return conclude("unknown", "cannot be compared, because a loss is not finite")
    split = "test" if "test" in gaps else "train"
    train_loss_gap = large["train_loss"] - small["train_loss"]
    if gaps[split] <= (_ACCURACY_MARGIN if has_accuracy else _RELATIVE_LOSS_MARGIN * abs(small[keys[split]])):
        if split == "test":
            return conclude("no gap", "scores about as well as the other model, or better")
    elif not fits_as_well(test_gap=gaps[split], train_gap=gaps["train"], train_loss_gap=train_loss_gap):
        return conclude("undertrained", "is undertrained, since it fits the training data worse too")
    elif split == "test":
        return conclude("generalizes worse", "generalizes worse, since it fits the training data about as well")
    return conclude("unknown", "fits the training data about as well, and there is no test data to compare on")
