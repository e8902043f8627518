"""Whether a baseline has learned anything that a larger batch could lose."""

import math

from torch import Tensor

from bigbatch.core.forward import get_target
from bigbatch.training import Run
from bigbatch.training.evaluation import evaluate_split
from bigbatch.trials.runner import make_not_learning_error

_MIN_IMPROVEMENT = 0.01
_LABEL_SAMPLE_SIZE = 4096


def check_learning(run: Run, split: str) -> list[str]:
    """Raise if `run` is no better on `split` than its initial model. Return a warning if it only learned the prior."""
    if split not in run.prepared_task.splits:  # a run that the user trained on another Task
        return []
    metric, higher_is_better = run.prepared_task.score_metric
    initial, final = (
        {name: metrics.get(f"{split}_{name}", math.nan) for name in ("loss", "accuracy", metric)}
        for metrics in (evaluate_split(run.prepared_task, run.initial_model(), split), run.metrics)
    )
    class_count = run.prepared_task.class_count
    uniform_loss = math.log(class_count) if class_count and not run.prepared_task.loss.is_sum else math.inf
    reference_loss = min(initial["loss"], uniform_loss)
    # An overfitted model can have a higher loss and still score better.
    chance_accuracy = 1 / class_count if class_count else initial["accuracy"]
    sampling_margin = 2 / math.sqrt(run.prepared_task.splits[split].size)
    has_lower_loss = final["loss"] < reference_loss - _MIN_IMPROVEMENT * abs(reference_loss)
    has_higher_accuracy = final["accuracy"] > max(initial["accuracy"], chance_accuracy + sampling_margin)
    gain = (final[metric] - initial[metric]) * (1 if higher_is_better else -1)
    has_better_custom_score = metric not in ("loss", "accuracy") and gain > _MIN_IMPROVEMENT * abs(initial[metric])
    if not (has_lower_loss or has_higher_accuracy or has_better_custom_score):
        raise make_not_learning_error(f"its {split} loss goes from {initial['loss']:.4g} to {final['loss']:.4g}")

    labels = get_target(next(run.prepared_task.splits[split].read(_LABEL_SAMPLE_SIZE))) if class_count else None
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        return []
    counts = labels[labels >= 0].unique(return_counts=True)[1].double()
    frequencies = counts / counts.sum()
    entropy, majority = float(-(frequencies * frequencies.log()).sum()), float(frequencies.max())
    sampling_margin = 2 * math.sqrt(majority * (1 - majority) / counts.sum())
    if final["loss"] < (1 - _MIN_IMPROVEMENT) * entropy or final["accuracy"] > majority + sampling_margin:
        return []
    return ["The baseline is no better than predicting the class frequencies, so matching it means little."]
