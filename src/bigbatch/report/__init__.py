"""Renders results as HTML pages, figures and terminal output."""

from bigbatch.report import advice, comparison, run, scaling, study  # noqa: F401
from bigbatch.report.blocks import plot
from bigbatch.report.page import save, to_html

__all__ = ["plot", "save", "to_html"]
