"""Estimate the gradient noise scale from the gradients that a training loop already computes."""

import math
from collections import deque
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from bigbatch.core.errors import BigbatchError
from bigbatch.methods.weights import get_trainable_parameters
from bigbatch.runtime import distributed
from bigbatch.runtime.progress import log_message

_MIN_SAMPLES = 5


class NoiseMonitor:
    """Estimates tr(Σ) / |G|², in examples, by comparing an update's gradient with its micro-batch gradients.

    Requires at least two micro-batches per update, counting accumulation steps and DDP ranks. Given n gradients h of b
    examples each, `(|Σh|² - Σ|h|²) / (n (n - 1))` is unbiased for the signal, and `b (Σ|h|² / n - signal)` for the
    noise. Both are averaged before dividing (McCandlish et al., 2018). Updates with unequal micro-batches or non-finite
    gradients are skipped. Training is unaffected, and only `value` and `interval` read from the device.

    Args:
        scaler: The loop's gradient scaler, if it has one.
        every: The number of updates between measurements.
        window: The number of most recent measurements to average.

    Example:
        >>> model = nn.Linear(4, 1)
        >>> monitor = NoiseMonitor(model, every=1)
        >>> for _ in range(10):
        ...     model.zero_grad()
        ...     for index in range(4):
        ...         model(torch.randn(8, 4)).square().mean().backward()
        ...         monitor.observe(8, last=index == 3)
        >>> value, (low, high) = monitor.value, monitor.interval
    """

    def __init__(
        self, model: nn.Module, *, scaler: torch.amp.GradScaler | None = None, every: int = 4, window: int = 50
    ) -> None:
        if every < 1 or window < _MIN_SAMPLES:
            raise BigbatchError(f"every = {every} must be at least 1, and window = {window} at least {_MIN_SAMPLES}.")
        self._parameters, self._scaler, self._period = get_trainable_parameters(model), scaler, every
        self._samples: deque[Tensor] = deque(maxlen=window)
        self._gradient_norms: dict[int, Tensor] = {}
        self._micro_batches: list[tuple[int, Tensor]] = []  # (size, squared gradient norm)
        self._hooks: list[RemovableHandle] = []
        self._update_count, self._has_warned = 0, False
        self._reset_hooks()

    def observe(self, examples: int, *, last: bool = True) -> None:
        """Call on every rank immediately after each `backward`, before unscaling or clipping.

        Args:
            examples: The number of examples in this rank's backward pass.
            last: Whether this pass completes an update.
        """
        if self._hooks:
            if not self._gradient_norms:
                raise BigbatchError("no gradient was computed since the last observe() call. Call backward() first.")
            self._micro_batches.append((examples, _sum_squares(list(self._gradient_norms.values()))))
            self._gradient_norms.clear()
            if last:
                self._record_sample()
        if last and self._period:
            self._update_count += 1
            self._reset_hooks()

    @property
    def value(self) -> float:
        """The noise scale. Infinite if the signal estimate is not positive, and NaN before the first measurement."""
        noise, signal = self._get_finite_samples().mean(0).tolist()
        return math.inf if signal <= 0 else max(noise, 0.0) / signal

    @property
    def interval(self) -> tuple[float, float]:
        """A 95% confidence interval (Fieller's method). Unbounded above unless the signal is significantly positive."""
        from scipy.special import stdtrit

        samples = self._get_finite_samples()
        if len(samples) < _MIN_SAMPLES:
            return 0.0, math.inf
        noise, signal = samples.mean(0).tolist()
        scaled_covariance = samples.T.cov() * float(stdtrit(len(samples) - 1, 0.975)) ** 2 / len(samples)
        (noise_variance, covariance), (_, signal_variance) = scaled_covariance.tolist()
        # The ratios r for which noise - r signal is not significantly nonzero: a r² - 2 b r + c <= 0.
        a, b, c = signal**2 - signal_variance, noise * signal - covariance, noise**2 - noise_variance
        q = b + math.sqrt(max(0.0, b**2 - a * c))  # the roots are c / q and q / a
        return c / q if c > 0 and q > 0 else 0.0, q / a if a > 0 and signal > 0 else math.inf

    def close(self) -> None:
        """Stop measuring, and remove the hooks from the model."""
        self._period = 0
        self._reset_hooks()

    def _reset_hooks(self) -> None:
        """Register gradient hooks only if the next update is measured, so that other updates have no overhead."""
        while self._hooks:
            self._hooks.pop().remove()
        if self._period and self._update_count % self._period == 0:
            self._hooks = [
                parameter.register_hook(unserializable_hook(partial(self._record_norm, index)))
                for index, parameter in enumerate(self._parameters)
                if parameter.requires_grad
            ]

    def _record_norm(self, index: int, gradient: Tensor) -> None:
        """A tensor hook receives the micro-batch gradient, before accumulation and all-reduce."""
        self._gradient_norms[index] = _compute_norm(gradient)

    def _record_sample(self) -> None:
        sizes, squared_norms = zip(*self._micro_batches, strict=True)
        self._micro_batches.clear()
        local_sum = torch.stack(squared_norms).sum()
        local_totals = torch.cat([local_sum[None], local_sum.new_tensor([sum(sizes), sum(size**2 for size in sizes)])])
        with distributed.use_existing_process_group():
            world_size = distributed.get_world_size()
            squared_norm_sum, size_sum, squared_size_sum = distributed.all_reduce_sum(local_totals)
        count = len(sizes) * world_size
        if count == 1:
            if not self._has_warned:
                log_message("NoiseMonitor requires accumulation or multiple ranks. Otherwise use bigbatch.noise_scale.")
            self._has_warned = True
            return
        update_norms = [_compute_norm(parameter.grad) for parameter in self._parameters if parameter.grad is not None]
        signal = (world_size**2 * _sum_squares(update_norms) - squared_norm_sum) / (count * (count - 1))
        sample = torch.stack([size_sum / count * (squared_norm_sum / count - signal), signal])
        # Undo the loss scale and the division by the number of accumulation steps, so that samples are comparable.
        loss_scale = 1.0 if self._scaler is None else self._scaler.scale(local_sum.new_ones(()))
        has_equal_sizes = torch.isclose(size_sum**2, count * squared_size_sum)
        self._samples.append((sample * (len(sizes) / loss_scale) ** 2).where(has_equal_sizes, math.nan))

    def _get_finite_samples(self) -> Tensor:
        samples = torch.stack(list(self._samples)).cpu().double() if self._samples else torch.empty(0, 2)
        return samples[samples.isfinite().all(1)]


def _compute_norm(gradient: Tensor) -> Tensor:
    values = gradient.detach().coalesce().values() if gradient.is_sparse else gradient.detach()
    return torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32))


def _sum_squares(norms: list[Tensor]) -> Tensor:
    return torch.stack([norm.to(norms[0].device) for norm in norms]).square().sum()
