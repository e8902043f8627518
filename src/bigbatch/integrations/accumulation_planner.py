"""Apply a batch size schedule inside a third-party trainer, by merging consecutive updates."""

from typing import Any

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from bigbatch.core.errors import BigbatchError
from bigbatch.methods.batch_schedule import BatchSchedule


class AccumulationPlanner:
    """Plans each update as an integer number of the trainer's base updates, and scales the learning rate to match.

    The learning rate is scaled only during `optimizer.step()`, so the trainer's scheduler is unaffected.
    """

    def __init__(self, schedule: BatchSchedule) -> None:
        self.schedule, self.lr_factor = schedule, 1.0
        self._hooks: list[RemovableHandle] = []
        self._original_lrs: list[tuple[dict[str, Any], Any]] = []

    def register_hooks(self, optimizer: Optimizer) -> None:
        self.remove_hooks()
        self._hooks.append(optimizer.register_step_pre_hook(self._scale_lrs))
        self._hooks.append(optimizer.register_step_post_hook(self._restore_lrs))

    def remove_hooks(self) -> None:
        self._restore_lrs()
        while self._hooks:
            self._hooks.pop().remove()

    def plan_update(self, seen: int, index: int, base_batch_size: int, max_count: int | None = None) -> int:
        """Return the number of base updates to merge, starting from base update `index` of the epoch.

        Trainers step when the batch index is a multiple of the accumulation steps, so the count must divide `index`.
        """
        if self.schedule.size(0) % base_batch_size:
            raise BigbatchError(
                f"the schedule's initial batch size, {self.schedule.size(0)}, is not a multiple of the trainer's "
                f"{base_batch_size} examples per update over all devices. Change one of them."
            )
        scheduled_count = self.schedule.size(seen) // base_batch_size
        limit = max(1, min(scheduled_count, max_count or scheduled_count))
        merge_count = next(count for count in range(limit, 0, -1) if index % count == 0)
        self.lr_factor = self.schedule.rate(seen, merge_count * base_batch_size)
        return merge_count

    def get_metrics(self, batch_size: int) -> dict[str, float]:
        return {"bigbatch/batch_size": float(batch_size), "bigbatch/lr_factor": self.lr_factor}

    def _scale_lrs(self, optimizer: Optimizer, *_: Any) -> None:
        self._restore_lrs()  # hooks run twice if the optimizer calls super().step()
        self._original_lrs = [(group, group["lr"]) for group in optimizer.param_groups if group["lr"] is not None]
        for group, lr in self._original_lrs:
            group["lr"] = lr * self.lr_factor

    def _restore_lrs(self, *_: Any) -> None:
        while self._original_lrs:
            group, lr = self._original_lrs.pop()
            group["lr"] = lr
