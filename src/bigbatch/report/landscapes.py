"""Paths, lines and surfaces."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bigbatch.measure import Path, Surface
from bigbatch.report import style
from bigbatch.report.style import Axes, Figure

_ENDPOINT_NAMES = ("first model", "second model")
_AXIS_LABELS = {
    "random": ("First filter-normalized direction", "Second filter-normalized direction"),
    "eigenvectors": ("Distance along the top eigenvector", "Distance along the second eigenvector"),
    "models": ("Distance towards the second model", "Orthogonal distance"),
}


def draw_path(axes: Axes, path: Path, metric: str = "loss", *, endpoint_names: Sequence[str] = _ENDPOINT_NAMES) -> None:
    """Draw `loss` or `accuracy` along a path, on training and test data. `endpoint_names` label alpha = 0 and 1."""
    curves = {"Training": getattr(path, metric), "Test": getattr(path, f"test_{metric}")}
    scale = 100 if metric == "accuracy" else 1
    scaled_curves = {name: _mask_non_finite(values) * scale for name, values in curves.items() if values is not None}
    line_styles = (style.BLUE, "-"), (style.VERMILION, "--")
    for (name, values), (color, line_style) in zip(scaled_curves.items(), line_styles, strict=False):
        axes.plot(path.alphas, values, line_style, color=color, marker=".", label=name)
    if metric == "loss" and style.should_use_log_scale(np.concatenate(list(scaled_curves.values()))):
        axes.set_yscale("log")
    axes.set_ylabel("Loss" if metric == "loss" else "Accuracy (%)")
    if path.kind == "random":
        axes.set_xlabel("Step along a filter-normalized direction")
        return
    axes.set_xlabel(f"Position on the {path.kind} path, alpha")
    for alpha, name, alignment in zip((0, 1), endpoint_names, ("right", "left"), strict=True):
        if path.alphas.min() <= alpha <= path.alphas.max():
            axes.axvline(alpha, color=style.GRAY, linewidth=0.8)
            transform = axes.get_xaxis_transform()
            axes.text(alpha, 1.01, style.escape_label(name), transform=transform, ha=alignment, va="bottom", fontsize=9)


def plot_path(path: Path, *, endpoint_names: Sequence[str] = _ENDPOINT_NAMES) -> Figure:
    metrics = ["loss"] if path.accuracy is None else ["loss", "accuracy"]
    figure, subplots = style.create_subplots(len(metrics), height=3.4)
    for axes, metric in zip(subplots, metrics, strict=True):
        draw_path(axes, path, metric, endpoint_names=endpoint_names)
    style.add_legend(figure)
    return figure


def plot_surfaces(surfaces: Sequence[tuple[str, Surface]], *, marks: Sequence[str] = ()) -> Figure:
    """Plot named surfaces on a shared color scale."""
    from matplotlib.colors import LogNorm, Normalize

    grids = [
        (", ".join(filter(None, [style.escape_label(name), split])), surface, _mask_non_finite(loss))
        for name, surface in surfaces
        for split, loss in (("training data", surface.loss), ("test data", surface.test_loss))
        if loss is not None
    ]
    losses = np.concatenate([loss.ravel() for _, _, loss in grids])
    low, high = (np.nanmin(losses), np.nanmax(losses)) if np.isfinite(losses).any() else (0, 1)
    log_scale = style.should_use_log_scale(losses)
    levels = np.geomspace(low, high, 21) if log_scale else np.linspace(low, max(high, low + 1e-6 * (1 + abs(low))), 21)
    figure, subplots = style.create_subplots(len(grids), height=3.9)
    for axes, (title, surface, loss) in zip(subplots, grids, strict=True):
        contours = axes.contourf(surface.x, surface.y, loss, levels, norm=LogNorm() if log_scale else Normalize())
        axes.plot(*surface.marks.T, "o", color="white", markeredgecolor=style.BLACK)
        for xy, name in zip(surface.marks, marks if len(surface.marks) > 1 else (), strict=False):
            box = {"boxstyle": "round,pad=0.2", "facecolor": "white", "edgecolor": "none"}
            label = style.escape_label(name)
            axes.annotate(label, xy, (0, 9), textcoords="offset points", ha="center", size=9, bbox=box)
        axes.set(xlabel=_AXIS_LABELS[surface.kind][0], ylabel=_AXIS_LABELS[surface.kind][1])
        axes.set_title(title, fontsize=10)
        axes.grid(False)
    figure.colorbar(contours, ax=subplots, label="Loss", ticks=levels[::4], format="{x:.3g}")
    return figure


def _mask_non_finite(values: NDArray[Any]) -> NDArray[Any]:
    return np.where(np.isfinite(values), values, np.nan)
