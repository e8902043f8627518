"""The storage format version, and the JSON reader that checks it."""

import json
from pathlib import Path
from typing import Any

from bigbatch import __version__
from bigbatch.core.errors import BigbatchError

FORMAT_VERSION = 1


class CorruptFileError(BigbatchError):
    """A stored file cannot be parsed. Callers that can recompute its content may catch this."""

    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"{path} is corrupt ({cause}). Rerun the command that wrote it.")
        self.path, self.cause = path, str(cause)

    def __reduce__(self) -> tuple[type["CorruptFileError"], tuple[Path, str]]:
        return CorruptFileError, (self.path, self.cause)


def read_json(path: Path) -> dict[str, Any]:
    """Read a stored JSON object. Raise if its format version is newer than `FORMAT_VERSION`."""
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise BigbatchError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise CorruptFileError(path, error) from None
    if not isinstance(document, dict) or not isinstance(document.get("format"), int):
        raise CorruptFileError(path, 'it has no integer "format" key')
    if document["format"] > FORMAT_VERSION:
        raise BigbatchError(
            f"{path} is in format {document['format']}, and bigbatch {__version__} reads up to "
            f"format {FORMAT_VERSION}. Upgrade bigbatch."
        )
    return document
