"""A recipe's learning rate schedule as a function of the number of examples seen."""

from dataclasses import dataclass

from torch.optim import Optimizer

from bigbatch.core.schedules import Schedule


@dataclass(frozen=True)
class LearningRateSchedule:
    """Decay is evaluated at the start of a step and warmup at its end, so no step has a learning rate of zero."""

    spec: Schedule
    total_examples: int

    def get_decay(self, examples_seen: float) -> float:
        return self.spec.get_decay_factor(examples_seen / self.total_examples)

    def get_momentum(self, examples_seen: float) -> float | None:
        return self.spec.get_momentum(examples_seen / self.total_examples)

    def get_lr_factor(self, examples_seen: int, batch_size: int, *, decay: float | None = None) -> float:
        """Return the multiplier of the base learning rate. `decay` overrides the scheduled decay factor."""
        warmup = self.spec.get_warmup_factor((examples_seen + batch_size) / self.total_examples)
        return warmup * (self.get_decay(examples_seen) if decay is None else decay)


def set_momentum(optimizer: Optimizer, momentum: float | None) -> None:
    """Set each group's `momentum` or `betas[0]`, as torch's cyclic schedulers do. None leaves them unchanged."""
    for group in optimizer.param_groups if momentum is not None else ():
        if "betas" in group:
            group["betas"] = (momentum, *group["betas"][1:])
        elif "momentum" in group:
            group["momentum"] = momentum
