"""One run's directory. Files are written atomically and the result last, so the process may be killed at any time."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import ValidationError

from bigbatch.core.errors import BigbatchError
from bigbatch.core.files import make_write_error, write_atomically
from bigbatch.core.record import Record
from bigbatch.runtime.progress import log_message
from bigbatch.store.format import FORMAT_VERSION, CorruptFileError, read_json
from bigbatch.store.records import Result, RunHeader
from bigbatch.store.tensors import StateDict, read_tensors, write_tensors


class RunLockedError(Exception):
    """Another process holds the run's lock."""


@dataclass(frozen=True)
class RunDirectory:
    """Tensor files are named `weights`, `initial`, `moments` (second moments) and `snapshots/<fraction>`."""

    path: Path

    @classmethod
    def open(cls, path: str | Path) -> "RunDirectory":
        """Open a finished run. This imports and executes no stored code."""
        directory = cls(Path(path))
        if not (directory.path / "run.json").is_file():
            raise BigbatchError(f"{path} is not a run directory: it has no run.json. Pass one that `train` printed.")
        directory.read_header()  # validates the format version
        if not directory.is_finished():
            raise BigbatchError(f"the run in {path} has not finished. Rerun the command that started it.")
        return directory

    def is_started(self) -> bool:
        return (self.path / "run.json").exists()

    def is_finished(self) -> bool:
        return (self.path / "result.json").exists()

    def read_header(self) -> RunHeader:
        return _read_record(self.path / "run.json", RunHeader)

    def write_header(self, header: RunHeader) -> None:
        _write_record(self.path / "run.json", header)

    def read_result(self) -> Result:
        return _read_record(self.path / "result.json", Result)

    def write_result(self, result: Result) -> None:
        """Mark the run as finished, and delete its checkpoints and temporary files."""
        _write_record(self.path / "result.json", result)
        with self._translate_os_errors():
            for path in (*self._checkpoint_paths, *self.path.rglob(".*.part")):
                path.unlink(missing_ok=True)

    def load_tensors(self, name: str) -> StateDict:
        return read_tensors(self.path / f"{name}.safetensors")[0]

    def save_tensors(self, name: str, tensors: Mapping[str, Any]) -> None:
        write_tensors(self.path / f"{name}.safetensors", tensors)

    def load_checkpoint(self) -> tuple[StateDict, dict[str, Any]] | None:
        """Return the tensors and metadata of the latest valid checkpoint."""
        for path in filter(Path.exists, self._checkpoint_paths):
            try:
                return read_tensors(path)
            except CorruptFileError:
                log_message(f"{path} is corrupt. Resuming from an earlier step.")
        return None

    def save_checkpoint(self, tensors: Mapping[str, Any], metadata: Mapping[str, Any]) -> None:
        latest, previous = self._checkpoint_paths
        with self._translate_os_errors():
            if latest.exists():
                latest.replace(previous)
        write_tensors(latest, tensors, metadata)

    def delete_files(self) -> None:
        """Delete the header first, so that an interrupted deletion does not leave what looks like a valid run."""
        if self.path.exists():
            with self._translate_os_errors():
                (self.path / "run.json").unlink(missing_ok=True)
                shutil.rmtree(self.path)

    def load_or_compute_measurement[R: Record](
        self, key: Mapping[str, Any], record_type: type[R], compute: Callable[[], R], *, save: bool = True
    ) -> R:
        """Load the measurement whose name and settings are `key`, or compute it and, if `save`, store it."""
        digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:12]
        path = self.path / "measurements" / f"{key['name']}-{digest}.json"
        if path.exists():
            try:
                return _read_record(path, record_type)
            except CorruptFileError:
                log_message(f"{path} is corrupt. Measuring again.")
        record = compute()
        if save:
            _write_record(path, record)
        return record

    @contextmanager
    def acquire_lock(self, *, wait: bool = True) -> Iterator[None]:
        """Exclude other processes from this run. The operating system releases the lock if its holder dies."""
        lock = FileLock(self.path.with_name(f".{self.path.name}.lock"))
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout:
            if not wait:
                raise RunLockedError from None
            log_message(f"Waiting for another process, which is training {self.path}.")
            lock.acquire()
        except OSError as error:
            if not self.is_finished():  # a finished run can still be read from a read-only store
                raise make_write_error(self.path, error) from None
        try:
            yield
        finally:
            lock.release()

    @property
    def _checkpoint_paths(self) -> tuple[Path, Path]:
        return self.path / "checkpoint.safetensors", self.path / "checkpoint.previous.safetensors"

    @contextmanager
    def _translate_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise make_write_error(self.path, error) from None


def _write_record(path: Path, record: Record) -> None:
    write_atomically(path, json.dumps({"format": FORMAT_VERSION} | record.to_dict(), indent=1))


def _read_record[R: Record](path: Path, record_type: type[R]) -> R:
    try:
        return record_type.model_validate(read_json(path))
    except ValidationError as error:
        raise CorruptFileError(path, f"{'.'.join(map(str, error.errors()[0]['loc']))} is missing or invalid") from None
