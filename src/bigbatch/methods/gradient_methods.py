"""Gradient clipping, and the adversarial and conservative training evaluated by Keskar et al. (2017)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from bigbatch.core.batches import Batch
from bigbatch.methods.method import BackwardFunction, Method
from bigbatch.methods.transform import map_inputs
from bigbatch.methods.weights import clone_gradients, clone_tensors, get_gradients, get_trainable_parameters


class GradientClipping(Method):
    def __init__(self, model: nn.Module, *, norm: float) -> None:
        self.parameters, self.max_norm = get_trainable_parameters(model), norm

    def compute_gradient(self, backward: BackwardFunction, batch: Batch, *, track: bool = True) -> Tensor:
        loss = backward(batch, track=track)
        nn.utils.clip_grad_norm_(list(get_gradients(self.parameters)), self.max_norm)
        return loss


class AdversarialTraining(Method):
    """Minimize `(1 - weight) L(x) + weight L(x + epsilon sign(dL/dx))` (Goodfellow et al., 2015)."""

    cost = 2.0

    def __init__(self, model: nn.Module, *, epsilon: float, weight: float) -> None:
        self.parameters, self.epsilon, self.weight = get_trainable_parameters(model), epsilon, weight

    def compute_gradient(self, backward: BackwardFunction, batch: Batch, *, track: bool = True) -> Tensor:
        batch = map_inputs(lambda x: x.detach().requires_grad_(x.is_floating_point()), batch)
        loss = backward(batch, track=track).clone()
        clean_gradients, clean_weight = clone_gradients(self.parameters), 1 - self.weight
        perturbed = map_inputs(lambda x: x.detach() + (0 if x.grad is None else self.epsilon * x.grad.sign()), batch)
        backward(perturbed, track=False)
        torch._foreach_mul_(list(get_gradients(self.parameters).values()), self.weight)
        for parameter, gradient in clean_gradients.items():
            if parameter.grad is None:
                parameter.grad = gradient * clean_weight
            else:
                parameter.grad.add_(gradient, alpha=clean_weight)
        return loss


class ConservativeTraining(Method):
    """Take `steps` optimizer steps per batch on `L(w) + strength / 2 |w - w0|²`, starting at `w0` (Li et al., 2014)."""

    def __init__(self, model: nn.Module, *, strength: float, steps: int) -> None:
        self.parameters, self.strength, self.steps = get_trainable_parameters(model), strength, steps
        self.cost = steps
        self.initial_values: dict[Tensor, Tensor] = {}  # empty in a batch's first step, where the proximal term is zero

    def apply_update(self, step: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
        initial_values = dict(zip(self.parameters, clone_tensors(self.parameters), strict=True))
        self.initial_values = {}
        loss = step(batch).clone()
        self.initial_values = initial_values
        for _ in range(self.steps - 1):
            step(batch)
        self.initial_values = {}
        return loss

    def compute_gradient(self, backward: BackwardFunction, batch: Batch, *, track: bool = True) -> Tensor:
        loss = backward(batch, track=track and not self.initial_values)
        if self.initial_values:
            gradients = get_gradients(self.parameters)
            with torch.no_grad():
                displacements = torch._foreach_sub(list(gradients), [self.initial_values[p] for p in gradients])
                torch._foreach_add_(list(gradients.values()), displacements, alpha=self.strength)
        return loss
