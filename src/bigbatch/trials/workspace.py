"""A trial's working directory: a mirror of the user's, in which relative paths read their files and write its own."""

import os
import shutil
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

_MAX_DIRECTORY_ENTRIES, _MAX_ENTRIES, _MAX_PARENT_ENTRIES = 500, 3000, 5000
_MAX_FILE_BYTES, _MAX_COPIED_BYTES = 16 << 20, 128 << 20


class Workspace:
    """Small files are copied. Large files, large directories and the parents' entries (for `../data`) are linked.

    Attributes:
        path: The mirror of `project`.
    """

    def __init__(self, project: Path, trial_directory: Path, *, excluded: Collection[Path]) -> None:
        self._project, self._root, self._excluded = project, trial_directory / "mirror", excluded
        self._copies: dict[Path, int] = {}
        self.path = self._get_mirror(project)
        self.path.mkdir(parents=True)
        for parent in project.parents:
            if len(entries := _list_entries(parent)) <= _MAX_PARENT_ENTRIES:
                for entry in entries:
                    if entry not in excluded and not os.path.lexists(self._get_mirror(entry)):
                        self._get_mirror(entry).symlink_to(entry)
        self._mirror_project()

    def get_original(self, path: Path) -> Path:
        """Return the user's path that `path` mirrors, or `path` if it is outside the mirror."""
        return self._project.anchor / path.relative_to(self._root) if path.is_relative_to(self._root) else path

    def keep_outputs(self, destination: Path) -> None:
        """Move the files that the trial wrote to `destination`, and delete the mirror."""
        for directory, _, names in self._root.walk():
            for path in (directory / name for name in names if directory.name != "__pycache__"):
                if not path.is_symlink() and self._copies.get(path) != path.stat().st_mtime_ns:
                    is_inside = path.is_relative_to(self.path)
                    target = destination / path.relative_to(self.path if is_inside else self._root)
                    if target.exists():  # the script wrote the same name to its output directory
                        target = target.with_stem(f"{target.stem}-working-directory")
                    target.parent.mkdir(parents=True, exist_ok=True)
                    path.replace(target)
        shutil.rmtree(self._root)

    def _mirror_project(self) -> None:
        pending, entry_count, copied_bytes = deque(_list_entries(self._project)), 0, 0
        while pending:
            entry, entry_count = pending.popleft(), entry_count + 1
            if entry in self._excluded:
                continue
            mirror = self._get_mirror(entry)
            if entry.is_dir():
                is_tool_directory = entry.name.startswith(".") or os.path.lexists(entry / "pyvenv.cfg")
                children = None if is_tool_directory or entry.is_symlink() else _list_entries(entry)
                limit = min(_MAX_DIRECTORY_ENTRIES, _MAX_ENTRIES - entry_count - len(pending))
                if children is not None and len(children) <= limit:
                    mirror.mkdir()
                    pending += children
                    continue
            elif entry.is_file() and entry.stat().st_size <= min(_MAX_FILE_BYTES, _MAX_COPIED_BYTES - copied_bytes):
                with suppress(PermissionError):
                    shutil.copy2(entry, mirror)
                    status = mirror.stat()
                    self._copies[mirror], copied_bytes = status.st_mtime_ns, copied_bytes + status.st_size
                    continue
            mirror.symlink_to(entry)

    def _get_mirror(self, path: Path) -> Path:
        return self._root / path.relative_to(path.anchor)


def _list_entries(directory: Path) -> list[Path]:
    try:
        return sorted(directory.iterdir())
    except OSError:
        return []
