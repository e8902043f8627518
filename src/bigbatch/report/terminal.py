"""Renders blocks on a terminal."""

import rich.box
import rich.table
import rich.text
from rich.console import Console, JustifyMethod

from bigbatch.core.text import escape_control_characters
from bigbatch.report.blocks import Callout, Code, EndOfSummary, Heading, Table, Text, Title, build_report

_TONE_STYLES = {"good": "bold green", "bad": "bold red", "neutral": "bold"}
_FILE_WIDTH = 200


def print_report(result: object) -> None:
    """Print the summary of a result's report, without figures or notes."""
    console = Console(markup=False, highlight=False, emoji=False)
    for block in build_report(result):
        match block:
            case EndOfSummary():
                return
            case Title(text, subtitle):
                console.print(_to_rich_text(text, "bold"), _to_rich_text(subtitle, "dim"), sep="\n" if subtitle else "")
            case Heading(text):
                console.print(_to_rich_text(text, "bold"))
            case Text(text):
                console.print(_to_rich_text(text))
            case Callout(headline, text, tone):
                style = _TONE_STYLES[tone]
                console.print(_to_rich_text(headline, style), _to_rich_text(text), sep="\n" if text else "")
            case Code(text):
                console.print(_to_rich_text(text.strip()), soft_wrap=True)
            case Table():
                # Redirected output has no width limit, so avoid truncating the numbers.
                (console if console.is_terminal else Console(width=_FILE_WIDTH)).print(_to_rich_table(block))
            case _:
                continue
        console.print()


def _to_rich_text(text: str, style: str = "") -> rich.text.Text:
    return rich.text.Text(escape_control_characters(text), style)


def _to_rich_table(block: Table) -> rich.table.Table:
    table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(block.header):
        alignment: JustifyMethod = "left" if index < block.label_column_count else "right"
        table.add_column(_to_rich_text(name), justify=alignment, overflow="fold")
    for row in block.rows:
        table.add_row(*map(_to_rich_text, row))
    return table
