"""Atomic file writes."""

import os
import uuid
from pathlib import Path

from bigbatch.core.errors import BigbatchError


def make_write_error(path: Path, error: OSError) -> BigbatchError:
    return BigbatchError(
        f"cannot write {path}: {error.strerror or error}. Free disk space, fix the directory's permissions or choose "
        "another directory, then run the command again. Existing files are intact."
    )


def write_atomically(path: Path, content: str | bytes) -> Path:
    """Write a temporary file, fsync it, and rename it to `path`. On failure, `path` is unchanged."""
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary_path.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise make_write_error(path, error) from None
    finally:
        if os.path.lexists(temporary_path):
            temporary_path.unlink()
    return path
