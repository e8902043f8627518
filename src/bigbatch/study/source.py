"""Published results of the work that a study reproduces. Reports display them; nothing is computed from them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bigbatch.core.errors import BigbatchError, make_unknown_name_error
from bigbatch.core.spec import Spec

_DIRECTORY = Path(__file__).with_name("sources")


class PublishedEntry(Spec):
    """One arm's results, each a value or `[mean, standard deviation]`. `at` selects one point of a sweep."""

    task: str
    arm: str
    at: dict[str, Any] = {}  # noqa: RUF012  (pydantic copies defaults)
    values: dict[str, float | tuple[float, float]]


class Source(Spec):
    citation: str
    note: str = ""
    departures: tuple[str, ...] = ()
    """Differences from the source that apply to every study of it."""
    figures: tuple[PublishedEntry, ...] = ()

    def has_entry(self, task: str, arm: str) -> bool:
        return any((entry.task, entry.arm) == (task, arm) for entry in self.figures)

    def find_values(self, task: str, arm: str, settings: Mapping[str, Any], quantity: str) -> tuple[float, ...]:
        """Return the published mean and standard deviation, omitting whichever is unavailable."""
        for entry in self.figures:
            if (entry.task, entry.arm, entry.at) == (task, arm, settings) and quantity in entry.values:
                value = entry.values[quantity]
                return value if isinstance(value, tuple) else (value,)
        return ()


def read_source(name: str, base_directory: Path) -> Source:
    """Read a built-in source by name, or a TOML file relative to `base_directory`."""
    if name.endswith(".toml"):
        return Source.from_toml_file(base_directory / name)
    paths = {path.stem: path for path in _DIRECTORY.glob("*.toml")}
    if name not in paths:
        raise BigbatchError(f"{make_unknown_name_error('source', name, paths)} For a custom source, pass a .toml file.")
    return Source.from_toml_file(paths[name])
