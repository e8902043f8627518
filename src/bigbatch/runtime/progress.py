"""Progress bars and log messages, written to stderr by global rank 0 only."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import cache

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from bigbatch.core.text import escape_control_characters
from bigbatch.runtime import distributed

_LOG_INTERVAL_SECONDS = 30

_progress_callback: ContextVar[Callable[[float], None] | None] = ContextVar("progress_callback", default=None)


@cache
def _get_display() -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("left"),
        console=Console(stderr=True, quiet=not distributed.is_global_rank_zero()),
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
        redirect_stderr=False,
        speed_estimate_period=300,
    )


def log_message(message: str) -> None:
    """Print one line to stderr, without disturbing the progress bars."""
    _get_display().console.print(
        escape_control_characters(message), markup=False, highlight=False, emoji=False, soft_wrap=True
    )


@contextmanager
def redirect_progress(callback: Callable[[float], None]) -> Iterator[None]:
    """Hide progress bars within the block, and pass each outermost bar's completed fraction to `callback`."""
    token = _progress_callback.set(callback)
    try:
        yield
    finally:
        _progress_callback.reset(token)


def reset_display() -> None:
    """Discard the display that a forked worker inherited from its parent."""
    _get_display.cache_clear()


@contextmanager
def show_progress(description: str, total: float, *, completed: int = 0) -> Iterator[Callable[[float], None]]:
    """Show a progress bar, and yield a function that advances it by an amount. Bars can be nested.

    If stderr is not a terminal, log a line every `_LOG_INTERVAL_SECONDS` instead.
    """
    advanced = 0.0
    if callback := _progress_callback.get():

        def advance_callback(amount: float) -> None:
            nonlocal advanced
            advanced += amount
            callback((completed + advanced) / total if total else 1)

        with redirect_progress(lambda _: None):
            yield advance_callback
        return

    display = _get_display()
    is_interactive = display.console.is_interactive
    if is_interactive and not display.tasks:
        display.start()
    task_id = display.add_task(escape_control_characters(description), total=total, completed=completed)
    start_time = last_log_time = time.monotonic()

    def advance(amount: float) -> None:
        nonlocal advanced, last_log_time
        advanced += amount
        if is_interactive:
            display.advance(task_id, amount)
        elif (now := time.monotonic()) - last_log_time > _LOG_INTERVAL_SECONDS and advanced:
            last_log_time = now
            remaining = timedelta(seconds=round((now - start_time) * max(0, total - completed - advanced) / advanced))
            status = f"{(completed + advanced) / total:.0%}, {remaining} left" if remaining else "finishing"
            log_message(f"{description}: {status}")

    try:
        yield advance
    finally:
        display.remove_task(task_id)
        if is_interactive and not display.tasks:
            display.stop()
