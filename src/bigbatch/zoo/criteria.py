"""Built-in criteria and metrics. The metrics' function names are hashed into run directory names."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from bigbatch.core.forward import align_class_dim
from bigbatch.core.loss import IGNORE_INDEX
from bigbatch.data.splits import Kind

CRITERIA: dict[str, type[nn.Module]] = {
    "cross_entropy": nn.CrossEntropyLoss,
    "nll": nn.NLLLoss,
    "bce": nn.BCEWithLogitsLoss,
    "mse": nn.MSELoss,
    "mae": nn.L1Loss,
    "huber": nn.HuberLoss,
}
DEFAULT_CRITERION = {"regression": "mse", "multilabel": "bce"}
IMPLIED_KIND = dict.fromkeys(("mse", "mae", "huber"), "regression")
IMPLIED_KIND |= dict.fromkeys(("cross_entropy", "nll"), "classification")


def in_units(metric: Callable[..., Any], mean: float, scale: float, outputs: Tensor, targets: Tensor) -> Any:
    """Compute `metric` in the target's original units, given standardized `outputs` and `targets`."""
    return metric(outputs.double() * scale + mean, targets.double() * scale + mean)


def _compute_residuals(outputs: Tensor, targets: Tensor) -> Tensor:
    return outputs.double() - targets.reshape(outputs.shape)


def mse(outputs: Tensor, targets: Tensor) -> Tensor:
    return _compute_residuals(outputs, targets).square().mean()


def rmse(outputs: Tensor, targets: Tensor) -> Tensor:
    return mse(outputs, targets).sqrt()


def mae(outputs: Tensor, targets: Tensor) -> Tensor:
    return _compute_residuals(outputs, targets).abs().mean()


def r2(outputs: Tensor, targets: Tensor) -> Tensor:
    """The fraction of the targets' variance that is explained."""
    return 1 - mse(outputs, targets) / targets.double().var(0, correction=0).mean()


def _flatten_predictions(outputs: Tensor, targets: Tensor, class_dim: int) -> tuple[Tensor, Tensor]:
    if outputs.numel() == targets.numel():  # binary classification with a single logit
        outputs = nn.functional.pad(outputs.reshape(-1, 1), (1, 0))
        targets = targets.flatten()
    outputs = align_class_dim(outputs, targets, class_dim).movedim(1, -1)
    mask = targets != IGNORE_INDEX
    return outputs[mask], targets[mask].long()


def top5(outputs: Tensor, targets: Tensor, class_dim: int = 1) -> Tensor:
    logits, labels = _flatten_predictions(outputs, targets, class_dim)
    return (logits.topk(min(5, logits.shape[1])).indices == labels[:, None]).any(1).double().mean()


def balanced_accuracy(outputs: Tensor, targets: Tensor, class_dim: int = 1) -> Tensor:
    """The mean recall of the classes that occur."""
    logits, labels = _flatten_predictions(outputs, targets, class_dim)
    counts, correct = labels.bincount(), labels.bincount((logits.argmax(1) == labels).double())
    return (correct / counts)[counts > 0].mean()


def perplexity(outputs: Tensor, targets: Tensor, class_dim: int = 1) -> Tensor:
    return nn.functional.cross_entropy(*_flatten_predictions(outputs, targets, class_dim)).exp()


class Metric(NamedTuple):
    function: Callable[[Tensor, Tensor], Tensor]
    higher_is_better: bool
    kinds: tuple[Kind, ...]


METRICS = {
    "mse": Metric(mse, False, ("regression",)),
    "rmse": Metric(rmse, False, ("regression",)),
    "mae": Metric(mae, False, ("regression",)),
    "r2": Metric(r2, True, ("regression",)),
    "top5": Metric(top5, True, ("classification", "language")),
    "balanced_accuracy": Metric(balanced_accuracy, True, ("classification", "language")),
    "perplexity": Metric(perplexity, False, ("classification", "language")),
}
