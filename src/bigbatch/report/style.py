"""The style of all figures. Neither pyplot nor the user's rcParams are modified."""

from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from bigbatch.core.text import escape_control_characters

if TYPE_CHECKING:
    import matplotlib.axes
    import matplotlib.figure

# Importing matplotlib takes half a second, and type aliases are evaluated lazily.
type Axes = matplotlib.axes.Axes
type Figure = matplotlib.figure.Figure

# The Okabe-Ito palette, which is colorblind-safe.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#222222")
BLUE, VERMILION, GREEN, *_, BLACK = COLORS
GRAY = "#767676"
MARKERS = ("o", "s", "D", "^", "v", "P", "X")


def get_color(index: int) -> str:
    return COLORS[index % len(COLORS)]


def get_marker(index: int) -> str:
    return MARKERS[index % len(MARKERS)]


def escape_label(text: object) -> str:
    """Escape a label so that matplotlib neither parses it as mathtext nor omits it from a legend."""
    escaped = escape_control_characters(text).replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped


def should_use_log_scale(values: NDArray[Any]) -> bool:
    """Whether the finite values are positive and span a factor of more than 30."""
    values = values[np.isfinite(values)]
    return bool(len(values) and 0 < 30 * values.min() < values.max())


def create_subplots(count: int = 1, *, columns: int = 2, height: float = 3.1) -> tuple[Figure, list[Axes]]:
    """Create a page-width figure with `count` subplots in rows of `columns`."""
    from matplotlib.figure import Figure

    columns = min(count, columns)
    row_count = -(-count // columns)
    figure = Figure(figsize=(9 if columns > 1 else 6.4, height * row_count), layout="constrained")
    subplots = [figure.add_subplot(row_count, columns, index + 1) for index in range(count)]
    for axes in subplots:
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["left", "bottom"]].set_color(GRAY)
        axes.tick_params(which="both", color=GRAY, labelsize=9)
        axes.grid(color="#e8e8e8", linewidth=0.8)
        axes.set_axisbelow(True)
        axes.set_prop_cycle(color=COLORS)
    return figure, subplots


def add_legend(figure: Figure, *, columns: int = 4) -> None:
    """Add one legend above the subplots, without duplicate labels."""
    entries = (zip(*axes.get_legend_handles_labels(), strict=True) for axes in figure.axes)
    if handles := {label: handle for handle, label in chain.from_iterable(entries)}:
        labels = list(handles)
        figure.legend(handles.values(), labels, loc="outside upper center", ncols=columns, frameon=False, fontsize=9)
