"""Error handling and memory checks shared by the readers."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bigbatch.core.errors import BigbatchError
from bigbatch.core.seeding import CPU
from bigbatch.core.text import escape_control_characters
from bigbatch.runtime import memory


@contextmanager
def wrap_read_errors(path: str | Path, description: str) -> Iterator[None]:
    """Re-raise any decoding error as a BigbatchError that names `path`. Libraries raise many types on corrupt data."""
    try:
        yield
    except BigbatchError:
        raise
    except UnicodeDecodeError:
        raise BigbatchError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except Exception as error:
        cause = (
            escape_control_characters(getattr(error, "strerror", None) or error).strip().rstrip(".")
            or type(error).__name__
        )
        raise BigbatchError(f"{path} cannot be read as {description}: {cause[:300]}. Replace or remove it.") from None


def check_fits_in_memory(source: object, byte_count: int) -> None:
    """Raise if `byte_count` exceeds the available host memory."""
    if byte_count > (available_bytes := memory.get_available_bytes(CPU)):
        raise BigbatchError(
            f"{source} needs {byte_count / 1e9:,.1f} GB of memory, and {available_bytes / 1e9:,.1f} GB is free. "
            'Load it lazily with a function that returns a Dataset: data = "module:function".'
        )
