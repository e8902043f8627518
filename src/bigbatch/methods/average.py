"""An exponential moving average of the weights."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from bigbatch.core import batches
from bigbatch.core import methods as specs
from bigbatch.core.batches import Batch
from bigbatch.core.errors import BigbatchError
from bigbatch.methods.method import Method
from bigbatch.methods.weights import assign_tensors, get_running_statistics, get_trainable_parameters, preserve_tensors


class WeightAverage(Method):
    """An exponential moving average of the parameters and BatchNorm running statistics, in at least float32.

    A step's contribution halves every `half_life` examples, so the decay is independent of the batch size. The average
    is bias-corrected: the initial weights do not contribute.

    Example:
        >>> model = nn.Linear(4, 2)
        >>> average = WeightAverage(model, half_life=10_000)
        >>> average.step(256)  # after each optimizer step
        >>> with average.scored():
        ...     logits = model(torch.randn(8, 4))
    """

    def __init__(self, model: nn.Module, *, half_life: float) -> None:
        self.half_life = specs.Average.from_dict({"half_life": half_life}).half_life
        tensors = get_trainable_parameters(model) + get_running_statistics(model)
        self.tensors = [tensor for tensor in tensors if tensor.is_floating_point()]
        self.averages = [t.detach().to(torch.promote_types(t.dtype, torch.float32), copy=True) for t in self.tensors]
        self.bias_correction = self.averages[0].new_zeros(())

    @torch.no_grad()
    def step(self, examples: int) -> None:
        """Add the model's current weights to the average, after an update on `examples` examples."""
        alpha = -math.expm1(-math.log(2) * examples / self.half_life)
        self.bias_correction.mul_(1 - alpha).add_(alpha)
        deltas = torch._foreach_sub(self.tensors, self.averages)
        torch._foreach_mul_(deltas, alpha / self.bias_correction)
        torch._foreach_add_(self.averages, deltas)

    def apply_update(self, step: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
        loss = step(batch)
        self.step(batches.count_examples(batch))
        return loss

    @contextmanager
    def scored(self) -> Iterator[None]:
        """Temporarily load the averaged weights into the model, to evaluate or save it."""
        with preserve_tensors(self.tensors):
            if self.bias_correction:
                assign_tensors(self.tensors, self.averages)
            yield

    def get_state(self) -> dict[str, Tensor]:
        return {"mass": self.bias_correction} | {str(index): average for index, average in enumerate(self.averages)}

    def state_dict(self) -> dict[str, Tensor]:
        return self.get_state()

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        state = self.get_state()
        if state_dict.keys() != state.keys() or any(state_dict[key].shape != state[key].shape for key in state):
            raise BigbatchError("state_dict does not match the model. Use the same architecture and frozen parameters.")
        for key, tensor in state.items():
            tensor.copy_(state_dict[key])
