"""Locate the data directory and download missing files."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import platformdirs

from bigbatch.core.errors import BigbatchError
from bigbatch.runtime.progress import show_progress

TIMEOUT_SECONDS = 10


class DataUnavailable(BigbatchError):
    """A built-in dataset is missing and was not downloaded."""


class RemoteFile(NamedTuple):
    url: str
    checksum: str
    """Either `md5:...` or `sha256:...`."""
    mirrors: tuple[str, ...] = ()
    """URLs that are tried in order if `url` fails. They are verified against the same checksum."""


def get_data_directory(data_dir: str | Path | None = None) -> Path:
    """Return `data_dir` if set, else `BIGBATCH_DATA`, else the user's cache directory."""
    directory = data_dir or os.environ.get("BIGBATCH_DATA") or platformdirs.user_cache_path("bigbatch")
    return Path(directory).expanduser().resolve()


def fetch_file(remote: RemoteFile, path: Path, *, download: bool) -> Path:
    """Download `remote` to `path` and return `path`. An existing file is neither verified nor replaced."""
    if os.path.lexists(path):
        return path
    hint = f"Save {remote.url} as that file, or set --data-dir or BIGBATCH_DATA to a directory with the data."
    if not download:
        raise DataUnavailable(f"{path} is missing. {hint}")
    failures = []
    for url in remote.url, *remote.mirrors:
        try:
            _download_file(url, remote.checksum, path)
        except OSError as error:  # includes the exceptions of `requests`
            failures.append(f"from {urlsplit(url).netloc} failed ({error.strerror or type(error).__name__})")
        except ValueError:
            failures.append(f"from {urlsplit(url).netloc} did not match the checksum {remote.checksum}")
        else:
            return path
    raise DataUnavailable(f"{path} is missing, and the download {', and '.join(failures)}. {hint}")


def _download_file(url: str, checksum: str, path: Path) -> None:
    import pooch

    with show_progress(f"Downloading {path.name}", 1) as advance:
        downloader = pooch.HTTPDownloader(
            progressbar=_ProgressAdapter(advance), chunk_size=1 << 16, timeout=TIMEOUT_SECONDS
        )
        # pooch downloads to a temporary file and renames it after verifying the checksum.
        pooch.retrieve(url, checksum, path.name, path.parent, downloader=downloader)


@dataclass
class _ProgressAdapter:
    """Adapts our progress callback to pooch's progress bar interface."""

    advance: Callable[[float], None]
    total: int = 0

    def update(self, count: int) -> None:
        self.advance(count / self.total if self.total else 0)

    def reset(self) -> None: ...

    def close(self) -> None: ...
