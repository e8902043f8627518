"""Reading a torch optimizer's settings into a recipe's tables."""

import gc
import glob
import pkgutil
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from bigbatch.core.errors import BigbatchError
from bigbatch.core.forward import unwrap_model
from bigbatch.core.from_scheduler import infer_step_count, list_descendants, read_schedule, validate_scheduler
from bigbatch.core.optimizers import OPTIMIZERS


def read_optimizer(
    optimizer: torch.optim.Optimizer,
    model: nn.Module | None,
    settings: dict[str, Any],
    scheduler: LRScheduler | None = None,
) -> dict[str, Any]:
    """Return a recipe's table: `optimizer`, `groups` and `schedule`, overridden by `settings`.

    `settings` may also hold `scheduler_steps`, the number of `scheduler.step()` calls in the run.
    """
    # By class, because another library's optimizer of the same name may follow another formula.
    names = {pkgutil.resolve_name(spec.implementation): name for name, spec in OPTIMIZERS.items()}
    if (name := names.get(type(optimizer))) is None:
        raise BigbatchError(
            f"unknown optimizer {type(optimizer).__name__!r}, from {type(optimizer).__module__}. A recipe can hold "
            f"{', '.join(spec.implementation.replace(':', '.') for spec in OPTIMIZERS.values())}."
        )
    groups = optimizer.param_groups
    if any(group.get("maximize") for group in groups):
        raise BigbatchError("a recipe minimizes its loss. Negate the loss and drop maximize=True.")
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        raise BigbatchError("the optimizer has step hooks, which a recipe cannot hold. Remove them.")
    if "decoupled_weight_decay" in groups[0] and name in ("adam", "adamw"):
        name = "adamw" if groups[0]["decoupled_weight_decay"] else "adam"

    keys = [
        key for key in OPTIMIZERS[name].model_fields if key in groups[0] and key not in ("lr", "weight_decay", "name")
    ]
    for key in (*keys, "decoupled_weight_decay"):
        if any(group.get(key) != groups[0].get(key) for group in groups):
            raise BigbatchError(
                f"the optimizer's groups differ in {key}; a recipe's differ only in lr and weight_decay."
            )

    lrs, settings = _read_learning_rates(optimizer, scheduler, settings)
    model = None if model is None else unwrap_model(model)
    decays = [float(group["weight_decay"]) for group in groups]
    lr, decay = next(filter(None, lrs), 0.0), max(decays)
    scaled_groups = [
        {
            "params": _get_parameter_patterns(group, model),
            "lr_scale": group_lr / lr,
            "decay_scale": group_decay / decay if decay else 1,
        }
        for group, group_lr, group_decay in zip(groups, lrs, decays, strict=True)
        if (group_lr, group_decay) != (lr, decay) and group["params"]
    ]
    if frozen_names := _list_frozen_names(optimizer, model):
        scaled_groups.insert(0, {"params": list(map(glob.escape, frozen_names)), "lr_scale": 0})
    options = {key: groups[0][key] for key in keys}
    return {"optimizer": {"name": name, "lr": lr, "weight_decay": decay, **options}, "groups": scaled_groups} | settings


def _read_learning_rates(
    optimizer: torch.optim.Optimizer, scheduler: LRScheduler | None, settings: dict[str, Any]
) -> tuple[list[float], dict[str, Any]]:
    """Return each group's peak learning rate, and `settings` with the schedule."""
    groups, settings = optimizer.param_groups, dict(settings)
    step_count = settings.pop("scheduler_steps", None)
    if scheduler is None:
        # A scheduler overwrites lr, and keeps the value that the user chose as initial_lr, or max_lr for OneCycleLR.
        if "schedule" in settings or not any("initial_lr" in group for group in groups):
            return [float(group.get("max_lr", group.get("initial_lr", group["lr"]))) for group in groups], settings
        scheduler = _find_scheduler(optimizer)
    name = type(scheduler).__name__
    if "schedule" in settings:
        raise BigbatchError(f"pass scheduler or schedule, not both; got {name} and {settings['schedule']!r}.")
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise BigbatchError(f"the {name} belongs to another optimizer. Pass scheduler.optimizer.")
    validate_scheduler(scheduler)
    if step_count is None:
        step_count = infer_step_count(scheduler, epochs=settings.get("epochs"), steps=settings.get("steps"))
    if not isinstance(step_count, int) or step_count < 1:
        raise BigbatchError(
            f"{name} does not record whether it is stepped per epoch or per batch. Pass the number of step() calls "
            f"in the run: scheduler_steps=epochs, or scheduler_steps=epochs * len(loader); got {step_count}."
        )
    schedule, lrs = read_schedule(scheduler, step_count)
    return lrs, settings | {"schedule": schedule}


def _find_scheduler(optimizer: torch.optim.Optimizer) -> LRScheduler:
    attached = [item for item in _find_instances(LRScheduler) if getattr(item, "optimizer", None) is optimizer]
    roots = set(attached).difference(*map(list_descendants, attached))
    if len(roots) != 1:
        names = " and ".join(sorted(type(root).__name__ for root in roots)) or "a scheduler"
        raise BigbatchError(
            f"{names} modified the optimizer: its groups have initial_lr. Pass one scheduler as scheduler= "
            '(ChainedScheduler combines several), or state the schedule, as in schedule="constant".'
        )
    return roots.pop()


def _list_frozen_names(optimizer: torch.optim.Optimizer, model: nn.Module | None) -> list[str]:
    """Return the names of the model's parameters that `optimizer` does not update."""
    members = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    if model is None:
        for module in _find_instances(nn.Module):
            parameters = set(module.parameters()) if hasattr(module, "_modules") else set()
            if parameters & members and any(parameter.requires_grad for parameter in parameters - members):
                raise BigbatchError(
                    f"the optimizer holds only some parameters of a {type(module).__name__}. Pass the model too."
                )
        return []
    if foreign := members.difference(model.parameters()):
        raise BigbatchError(
            f"{len(foreign)} of the optimizer's {len(members)} parameters are not in the {type(model).__name__}. "
            "Pass a model that holds them all."
        )
    return [name for name, item in model.named_parameters() if not (item in members and item.requires_grad)]


def _find_instances[T](cls: type[T]) -> list[T]:
    """An optimizer has no reference to its scheduler or model, so only the garbage collector can list them."""
    gc.collect()
    return [item for item in gc.get_objects() if cls in type(item).__mro__]


def _get_parameter_patterns(group: dict[str, Any], model: nn.Module | None) -> list[str]:
    if model is not None:
        members = set(group["params"])
        return [glob.escape(name) for name, parameter in model.named_parameters() if parameter in members]
    if "param_names" not in group:
        raise BigbatchError("the optimizer's groups differ, so their parameters need names. Pass the model too.")
    return [glob.escape(name) for name in group["param_names"]]
