"""Capture a whole training step as one CUDA graph.

A replay skips the step's Python code, and no finite test proves that this code has no side effects. So only modules
that are known to be stateless are captured: see `is_stateless`.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules
from torch.utils._pytree import tree_leaves

from bigbatch.core import batches
from bigbatch.core.seeding import use_seed
from bigbatch.core.text import get_first_line
from bigbatch.runtime import memory
from bigbatch.runtime.progress import log_message

type StepFunction = Callable[[Any], Tensor]
type Closure = Callable[[], Tensor]

_WARMUP_STEPS = 2  # eager steps that create the optimizer state and let cuDNN select its kernels
_MAX_CACHED_GRAPHS = 3  # the full batch, an epoch's last batch, and one more while the batch size grows
# Relative, for the loss, the parameter update and the buffer update. Atomic additions make even eager steps differ.
_TOLERANCES = (1e-2, 0.1, 0.1)
_STATELESS_PACKAGES = ("torch.nn.", "torch._C.", "bigbatch.")


def should_capture(device: torch.device, step_bytes: int) -> bool:
    """Each graph holds its memory permanently, and launch overhead is negligible for a step that fills the device."""
    return device.type == "cuda" and step_bytes * (_MAX_CACHED_GRAPHS + 1) < memory.get_available_bytes(device)


def is_stateless(module: object) -> bool:
    """Whether `module` is a tree of stock `torch.nn` and built-in layers that calls no user code and has no hooks."""
    if not isinstance(module, nn.Module) or torch_modules._has_any_global_hook():
        return False
    for layer in module.modules():
        hooks = (layer._forward_pre_hooks, layer._forward_hooks, layer._backward_pre_hooks, layer._backward_hooks)
        hook_functions = (function for registry in hooks for function in registry.values())
        functions = [type(layer), *filter(callable, vars(layer).values()), *hook_functions]
        if not all(getattr(function, "__module__", "").startswith(_STATELESS_PACKAGES) for function in functions):
            return False
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.momentum is None:  # synchronizes with the host
            return False
    return not any(parameter._backward_hooks or parameter.is_complex() for parameter in module.parameters())


def record_graph(closure: Closure) -> Closure:
    """Warm up and capture `closure`. The returned function replays it, and returns the same output tensor each time."""
    graph, main_stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    capture_stream = _get_capture_stream(torch.cuda.current_device())
    sync_debug_mode = torch.cuda.get_sync_debug_mode()
    capture_stream.wait_stream(main_stream)
    try:
        # Libraries allocate a workspace per stream, which must happen before capture. The warmup also detects host
        # synchronization, which would corrupt the CUDA state during capture.
        with torch.cuda.stream(capture_stream), warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error")
            closure()
    finally:
        torch.cuda.set_sync_debug_mode(sync_debug_mode)
        main_stream.wait_stream(capture_stream)
    try:
        # thread_local: DataLoader threads may call CUDA concurrently.
        with torch.cuda.graph(graph, stream=capture_stream, capture_error_mode="thread_local"):
            output = closure()
    except RuntimeError:
        # A failed capture leaves its stream current and the RNG in capture mode. A successful capture resets the RNG.
        torch.cuda.set_stream(main_stream)
        with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=capture_stream):
            torch.zeros(1, device="cuda")
        raise

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


@cache
def _get_capture_stream(device_index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device_index)


class _CaptureError(Exception):
    """The step cannot be captured. The message is the reason."""


@dataclass
class _CacheEntry:
    call_count: int = 0
    static_inputs: Any = None
    """The input buffers that a replay reads."""
    static_tensors: tuple[Tensor, ...] = ()
    replay: Closure | None = None


class CapturedStep:
    """Replays `step` from one graph per input shape. Falls back to eager mode if capture or its validation fails.

    `get_state_tensors` returns the tensors that `step` modifies in place, other than the model's.
    """

    def __init__(self, step: StepFunction, get_state_tensors: Callable[[], Iterable[Tensor]], model: nn.Module) -> None:
        self._step, self._get_state_tensors, self._model = step, get_state_tensors, model
        self._cache: dict[tuple[object, ...], _CacheEntry] = {}
        self._is_disabled = False

    def __call__(self, inputs: Any) -> Tensor:
        if self._is_disabled:
            return self._step(inputs)
        tensors = batches.get_tensors(inputs)
        key = tuple((tensor.shape, tensor.dtype) for tensor in tensors)
        entry = self._cache[key] = self._cache.pop(key, _CacheEntry())  # reinsertion keeps the cache in LRU order
        if len(self._cache) > _MAX_CACHED_GRAPHS:
            del self._cache[next(iter(self._cache))]
        entry.call_count += 1
        if entry.call_count == _WARMUP_STEPS:
            entry.static_inputs = batches.map_tensors(torch.clone, inputs)
            entry.static_tensors = tuple(batches.get_tensors(entry.static_inputs))
        if entry.call_count <= _WARMUP_STEPS:
            return self._step(inputs)
        try:
            entry.replay = entry.replay or self._capture(entry, inputs, next(self._model.parameters()).device)
        except (_CaptureError, RuntimeError) as error:
            self._disable_capture(
                str(error) if isinstance(error, _CaptureError) else f"failed: {get_first_line(error)}"
            )
        if entry.replay is None:
            return self._step(inputs)
        torch._foreach_copy_(entry.static_tensors, tensors)
        return entry.replay().clone()

    def _disable_capture(self, reason: str) -> None:
        log_message(f"Training in eager mode, because the CUDA graph {reason}.")
        self._is_disabled = True
        self._cache.clear()

    def _capture(self, entry: _CacheEntry, inputs: Any, device: torch.device) -> Closure:
        """Capture on the previous inputs and validate on `inputs`, then restore the training state."""
        if len(tree_leaves(entry.static_inputs)) > len(entry.static_tensors):
            raise _CaptureError("would treat the batch's non-tensor values as constants")
        parameters, buffers = list(self._model.parameters()), list(self._model.buffers())
        state_tensors = (*self._get_state_tensors(), *parameters, *buffers)
        saved_state = {tensor: tensor.detach().clone() for tensor in state_tensors}

        @torch.inference_mode()
        def restore_state() -> None:
            for tensor, saved in reversed(saved_state.items()):
                tensor.copy_(saved)

        def run_from_saved_state(closure: Closure) -> list[Tensor]:
            """Return the loss, the parameter update and the buffer update."""
            restore_state()
            with use_seed(0, device):
                loss = closure().clone()
            return [loss, *(_compute_delta(tensors, saved_state, device) for tensors in (parameters, buffers))]

        eager_step = partial(self._step, entry.static_inputs)
        try:
            with use_seed(0, device):
                replay = record_graph(eager_step)
            torch._foreach_copy_(entry.static_tensors, batches.get_tensors(inputs))
            replay_results, eager_results = run_from_saved_state(replay), run_from_saved_state(eager_step)
        finally:
            restore_state()
        comparisons = zip(replay_results, eager_results, _TOLERANCES, strict=True)
        if not all((actual - expected).norm() <= rtol * expected.norm() for actual, expected, rtol in comparisons):
            raise _CaptureError("disagrees with the eager step")
        return replay


def _compute_delta(tensors: Iterable[Tensor], saved_state: Mapping[Tensor, Tensor], device: torch.device) -> Tensor:
    """Concatenate the changes since `saved_state`. Unchanged entries give 0, including a mask's infinite ones."""
    deltas = [
        (tensor.detach() - saved_state[tensor]).where(tensor != saved_state[tensor], 0).flatten()
        for tensor in tensors
        if tensor.is_floating_point() and tensor.layout == torch.strided
    ]
    return torch.cat([torch.zeros(1, device=device), *deltas])
