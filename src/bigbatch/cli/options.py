"""The options that commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

DEFAULT_OUT = Path("bigbatch-out")

RunFilePath = Annotated[Path, Argument(metavar="RUN.toml", help="A file with a [task] and a [recipe] table.")]
Out = Annotated[Path, Option(metavar="DIR", help="The store: the directory in which runs and reports are cached.")]
DataDir = Annotated[Path | None, Option(metavar="DIR", help="The dataset directory. Overrides BIGBATCH_DATA.")]
Device = Annotated[str | None, Option(metavar="NAME", help="cpu, cuda or cuda:N. By default, a GPU if there is one.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object on standard output.")]
Fresh = Annotated[bool, Option("--fresh", help="Train again, even if the store holds the run.")]
