"""TensorBoard logging of learning curves."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from bigbatch.core.errors import BigbatchError
from bigbatch.store import CurvePoint


@contextmanager
def open_curve_writer(directory: Path, examples_seen: int) -> Iterator[Callable[[CurvePoint], None]]:
    """Log against examples seen, to align batch sizes. Earlier events past `examples_seen` are purged."""
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise BigbatchError("TensorBoard is not installed. Run: pip install tensorboard") from None

    with SummaryWriter(directory / "tensorboard", purge_step=examples_seen + 1, flush_secs=10) as writer:

        def write_point(point: CurvePoint) -> None:
            values = {"batch_loss": point.loss, "lr": point.lr, "batch_size": point.batch_size} | point.metrics
            for name, value in values.items():
                writer.add_scalar(name, value, point.examples)

        yield write_point


def write_curves(directory: Path, history: Iterable[CurvePoint]) -> None:
    """Write the curves of a finished run."""
    with open_curve_writer(directory, 0) as write_point:
        for point in history:
            write_point(point)
