"""The elements of a report. A result is converted to blocks once, and then rendered as HTML or on a terminal."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import singledispatch
from typing import Literal

from bigbatch.core.errors import BigbatchError
from bigbatch.report.style import Figure


@dataclass(frozen=True)
class Title:
    text: str
    subtitle: str = ""


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Note:
    """A footnote on method or interpretation. Omitted on the terminal."""

    text: str


@dataclass(frozen=True)
class Callout:
    """A highlighted summary."""

    headline: str
    text: str = ""
    tone: Literal["good", "bad", "neutral"] = "neutral"


@dataclass(frozen=True)
class Code:
    text: str
    label: str = ""


@dataclass(frozen=True)
class Table:
    """The first `label_column_count` columns are left-aligned labels. The others are right-aligned numbers."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    label_column_count: int = 1


@dataclass(frozen=True)
class LazyFigure:
    """A lazily drawn figure. Omitted on the terminal."""

    draw: Callable[[], Figure]
    caption: str = ""


@dataclass(frozen=True)
class EndOfSummary:
    """Marks the end of the terminal output. Later blocks appear only in HTML."""


type Block = Title | Heading | Text | Note | Callout | Code | Table | LazyFigure | EndOfSummary


@singledispatch
def build_report(result: object) -> list[Block]:
    """Convert a result to report blocks. Each result type registers an implementation."""
    raise BigbatchError(f"there is no report for a {type(result).__name__}. Pass a result that bigbatch returned.")


def plot(result: object) -> Figure:
    """Return the first figure of a result's report, as a matplotlib Figure."""
    for block in build_report(result):
        if isinstance(block, LazyFigure):
            return block.draw()
    raise BigbatchError(f"this {type(result).__name__} has nothing to plot.")
