"""`bigbatch report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from bigbatch.cli.options import Json
from bigbatch.cli.output import emit_result


def render_report(
    directory: Annotated[Path, Argument(metavar="DIR", help="A run directory, a report directory or a store.")],
    out: Annotated[Path | None, Option(metavar="DIR", help="The output directory. By default, the result's.")] = None,
    as_json: Json = False,
) -> None:
    """Build the HTML report of stored results, without training or importing user code."""
    from bigbatch.report import save
    from bigbatch.report.storage import HTML_FILENAME, read_result

    result, result_directory = read_result(directory)
    emit_result(result, as_json=as_json, report=save(result, (out or result_directory) / HTML_FILENAME).resolve())
