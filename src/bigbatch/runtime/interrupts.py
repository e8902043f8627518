"""Defer SIGINT and SIGTERM until a checkpoint has been saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

import torch

from bigbatch.runtime import distributed


class Interrupted(KeyboardInterrupt):
    def __init__(self, signal_number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(signal_number).name}. Run the same command again to continue.")
        self.signal_number = signal_number

    def __reduce__(self) -> tuple[type["Interrupted"], tuple[int]]:
        return Interrupted, (self.signal_number,)


@contextmanager
def use_signal_handler(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    is_main_thread = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous_handlers = {signal_number: signal.signal(signal_number, handler) for signal_number in signals}
    try:
        yield
    finally:
        for signal_number, previous_handler in previous_handlers.items():
            signal.signal(signal_number, previous_handler)


def raise_interrupted(signal_number: int, _frame: FrameType | None = None) -> None:
    """A signal handler that raises immediately."""
    raise Interrupted(signal_number)


@contextmanager
def defer_signals() -> Iterator[Callable[[], int]]:
    """Yield a function that returns the signal pending on any rank, or 0. A second SIGINT raises immediately."""
    received_signal = 0

    def record_signal(signal_number: int, _frame: FrameType | None) -> None:
        nonlocal received_signal
        # With several ranks, the second SIGINT may be torchrun forwarding the first.
        if received_signal == signal_number == signal.SIGINT and distributed.get_world_size() == 1:
            raise_interrupted(signal_number)
        received_signal = signal_number

    def get_pending_signal() -> int:
        if distributed.get_world_size() == 1:
            return received_signal
        return (received_signal or signal.SIGTERM) if distributed.all_reduce_sum(torch.tensor(received_signal)) else 0

    with use_signal_handler(record_signal):
        yield get_pending_signal
    if received_signal:
        raise_interrupted(received_signal)
