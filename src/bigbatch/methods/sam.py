"""Sharpness-aware minimization."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from bigbatch.core import methods as specs
from bigbatch.core.batches import Batch
from bigbatch.core.errors import BigbatchError
from bigbatch.methods.method import BackwardFunction, Method
from bigbatch.methods.weights import get_gradients, get_running_statistics, get_trainable_parameters, preserve_tensors


class SAM(Method):
    """Compute the gradient at `w + rho g / |g|` (Foret et al., 2021). Works with any optimizer.

    With `adaptive`, the perturbation is `rho w² g / |w g|`, which is invariant to rescaling the weights (Kwon et al.,
    2021). `rho` defaults to 0.05, or 0.5 with `adaptive`. The perturbation is independent of the gradient's scale, so
    a gradient scaler needs no extra call. There is no state between steps.

    Example:
        >>> model, x = nn.Linear(4, 1), torch.randn(8, 4)
        >>> sam = SAM(model)
        >>> model(x).square().mean().backward()
        >>> with sam.perturbed():
        ...     model(x).square().mean().backward()
    """

    cost = 2.0

    def __init__(self, model: nn.Module, *, rho: float | None = None, adaptive: bool = False) -> None:
        spec_class = specs.AdaptiveSharpnessAware if adaptive else specs.SharpnessAware
        self.model, self.adaptive = model, adaptive
        self.rho = spec_class.from_dict({} if rho is None else {"rho": rho}).rho

    @contextmanager
    def perturbed(self) -> Iterator[None]:
        """Perturb the weights and clear the gradients. Enter after a batch's backward passes, and repeat them inside.

        On exit, the weights and BatchNorm running statistics are restored exactly.
        """
        with preserve_tensors(get_running_statistics(self.model)), self._perturb_parameters():
            self.model.zero_grad()
            yield

    def compute_gradient(self, backward: BackwardFunction, batch: Batch, *, track: bool = True) -> Tensor:
        loss = backward(batch, track=track).clone()
        with self._perturb_parameters():
            backward(batch, track=False)
        return loss

    @contextmanager
    def _perturb_parameters(self) -> Iterator[None]:
        gradients = get_gradients(get_trainable_parameters(self.model))
        if not gradients:
            raise BigbatchError("SAM requires a gradient, but no parameter has one. Call backward() first.")
        parameters, directions = list(gradients), list(gradients.values())
        with preserve_tensors(parameters):
            with torch.no_grad():
                if self.adaptive:
                    directions = list(torch._foreach_mul(directions, parameters))
                perturbations = torch._foreach_mul(directions, self.rho / nn.utils.get_total_norm(directions))
                if self.adaptive:
                    torch._foreach_mul_(perturbations, parameters)
                # Zero and non-finite gradients give no perturbation. An overflow then recurs, and the scaler skips it.
                torch._foreach_add_(parameters, [tensor.nan_to_num_(0, 0, 0) for tensor in perturbations])
            yield
