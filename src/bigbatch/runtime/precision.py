"""Control of autocast, loss scaling and TF32."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Precision = Literal["float32", "bfloat16", "float16"]


def has_bfloat16(device: torch.device) -> bool:
    """Whether `device` supports bfloat16 natively. Emulation is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def use_autocast(device: torch.device, precision: Precision) -> AbstractContextManager[object]:
    # Cached weight casts would be stale in a graph replay, or in a second pass at perturbed weights.
    return torch.autocast(device.type, getattr(torch, precision), cache_enabled=False)


class GradientScaler:
    """Dynamic loss scaling with the defaults of `torch.amp.GradScaler`, which can unscale only once per step.

    Methods such as SAM read several gradients per step, so each is unscaled as soon as it is computed.
    """

    _INITIAL_SCALE, _GROWTH_INTERVAL = 2.0**16, 2000

    def __init__(self) -> None:
        self.scale, self._finite_step_count, self._has_overflowed = self._INITIAL_SCALE, 0, False

    def unscale_gradients(self, gradients: list[Tensor]) -> None:
        """Divide `gradients` by `scale`, or zero them after an overflow."""
        torch._foreach_div_(gradients, self.scale)
        if not torch.stack([gradient.sum() for gradient in gradients]).isfinite().all():
            self._has_overflowed = True
            torch._foreach_zero_(gradients)

    def step_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Step `optimizer` unless a gradient of this step overflowed, then update `scale`."""
        if self._has_overflowed:
            self.scale, self._finite_step_count, self._has_overflowed = self.scale / 2, 0, False
            return
        optimizer.step()
        self._finite_step_count += 1
        if self._finite_step_count == self._GROWTH_INTERVAL:
            self.scale, self._finite_step_count = self.scale * 2, 0

    def state_dict(self) -> dict[str, Tensor]:
        return {"scale": torch.tensor(self.scale), "finite_step_count": torch.tensor(self._finite_step_count)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.scale, self._finite_step_count = float(state["scale"]), int(state["finite_step_count"])


@contextmanager
def use_full_precision(device: torch.device) -> Iterator[None]:
    """Disable autocast and TF32. cuDNN uses TF32 for float32 convolutions by default."""
    with _disable_tf32() if device.type == "cuda" else nullcontext(), torch.autocast(device.type, enabled=False):
        yield


@contextmanager
def _disable_tf32() -> Iterator[None]:
    """torch raises if `allow_tf32` and `fp32_precision` disagree, so both are set."""
    backends: Any = torch.backends
    matmul, cudnn = backends.cuda.matmul, backends.cudnn
    previous = {backend: backend.fp32_precision for backend in (matmul, cudnn.conv, cudnn.rnn)}
    # Recent versions can also restore which settings are inherited from `torch.backends.fp32_precision`.
    exact_state = backends._get_fp32_precision_state() if hasattr(backends, "_get_fp32_precision_state") else None
    try:
        matmul.allow_tf32 = cudnn.allow_tf32 = False
        for backend in previous:
            backend.fp32_precision = "ieee"  # otherwise it may inherit "tf32"
        yield
    finally:
        if exact_state is not None:
            backends._set_fp32_precision_state(exact_state)
        else:
            matmul.allow_tf32, cudnn.allow_tf32 = previous[matmul] == "tf32", previous[cudnn.conv] == "tf32"
            for backend, precision in previous.items():
                backend.fp32_precision = precision


def avoid_emulated_bfloat16(device: torch.device) -> AbstractContextManager[object]:
    """Replace casts to bfloat16 with float32 copies, if `device` has no native bfloat16."""
    return nullcontext() if has_bfloat16(device) else _Bfloat16ToFloat32Mode()


class _Bfloat16ToFloat32Mode(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.bfloat16 or (func is Tensor.to and (kwargs or {}).get("dtype") is torch.bfloat16):
            return args[0].to(torch.float32, copy=True)
        return func(*args, **kwargs or {})
