"""Memory queries, and the out-of-memory policy."""

import ctypes
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil
import torch
from torch import Tensor, nn

from bigbatch.core.errors import BigbatchError


class InsufficientMemoryError(BigbatchError):
    """A batch does not fit in memory, and cannot be split further without changing the result."""


def get_available_bytes(device: torch.device) -> int:
    """Bytes that can still be allocated on `device`."""
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached_bytes
    free_bytes = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError):  # psutil ignores a container's limit
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free_bytes = min(free_bytes, limit - psutil.Process().memory_info().rss)
    return free_bytes


@contextmanager
def track_peak_bytes(device: torch.device) -> Iterator[Callable[[], int]]:
    """Yield a function that returns the peak bytes allocated by the block on an accelerator, or 0 on CPU."""
    if device.type == "cpu":
        yield lambda: 0
        return
    torch.accelerator.reset_peak_memory_stats(device)
    initial_bytes = torch.accelerator.memory_allocated(device)
    yield lambda: torch.accelerator.max_memory_allocated(device) - initial_bytes


def is_out_of_memory(error: BaseException) -> bool:
    # torch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def retry_on_out_of_memory[T](
    function: Callable[[int], T], max_size: int, get_failed_size: Callable[[int], int] = lambda max_size: max_size
) -> tuple[T, int]:
    """Call `function(max_size)`, halving the micro-batch size until it fits. Returns the result and the final limit.

    Args:
        get_failed_size: Maps the limit of a failed call to the number of examples that it actually ran at once.
            It raises if those examples cannot be split.
    """
    while True:
        try:
            return function(max_size), max_size
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        # Outside the handler, whose traceback keeps the tensors of the failed call alive.
        failed_size = get_failed_size(max_size)
        if failed_size == 1:
            raise InsufficientMemoryError(
                "a single example does not fit in memory. Use a smaller model or a larger device."
            )
        max_size = failed_size // 2


def count_activation_bytes(model: nn.Module, forward: Callable[[], object]) -> int:
    """Bytes that `forward` saves for the backward pass, excluding the parameters and buffers of `model`."""
    model_tensors = (tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.layout == torch.strided)
    model_addresses = {tensor.untyped_storage().data_ptr() for tensor in model_tensors}
    bytes_by_address: dict[int, int] = {}

    def record_tensor(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided and (address := tensor.untyped_storage().data_ptr()) not in model_addresses:
            bytes_by_address[address] = tensor.nbytes
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        forward()
    return sum(bytes_by_address.values())


@cache
def disable_malloc_trim() -> None:
    """Make glibc reuse large freed blocks, for the rest of the process.

    By default it returns them to the kernel, and a CPU pass then spends up to half its time on page faults.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for option in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(option, 1 << 30)
