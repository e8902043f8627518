"""Renders blocks as a self-contained HTML page, with no scripts or external resources."""

import io
import warnings
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from bigbatch import __version__
from bigbatch.core.files import write_atomically
from bigbatch.report import blocks as block_types
from bigbatch.report.blocks import LazyFigure, Title, build_report, plot


def to_html(result: object) -> str:
    """Render a result's tables and figures as an HTML fragment, as shown in notebooks."""
    return _render_template("fragment.html", result)


def save(result: object, path: str | Path) -> Path:
    """Write a result's report to `path`, or its main figure if that ends in .png, .svg or .pdf."""
    if (suffix := Path(path).suffix.lower()) in (".png", ".svg", ".pdf"):
        plot(result).savefig(image := io.BytesIO(), format=suffix[1:], dpi=150)
        return write_atomically(Path(path), image.getvalue())
    return write_atomically(Path(path), _render_template("page.html", result))


def _render_template(template: str, result: object) -> str:
    blocks = build_report(result)
    title = next((block.text for block in blocks if isinstance(block, Title)), "Report")
    return _get_environment().get_template(template).render(blocks=blocks, title=title, version=__version__)


@cache
def _get_environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader("bigbatch.report")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["svg"], environment.tests["instance"] = _render_svg, isinstance
    environment.globals["types"] = block_types
    return environment


def _render_svg(block: LazyFigure) -> Markup:
    import matplotlib

    buffer = io.StringIO()
    settings: Any = {"svg.fonttype": "none", "svg.hashsalt": block.caption, "text.usetex": False}
    with matplotlib.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, with its own fonts
        block.draw().savefig(buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    svg = buffer.getvalue()
    return Markup(svg[svg.index("<svg") :])
