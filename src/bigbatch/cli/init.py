"""`bigbatch init`."""

import os
import shlex
from importlib.resources import files
from pathlib import Path
from typing import Annotated

from typer import Argument

from bigbatch.core.errors import BigbatchError
from bigbatch.core.files import write_atomically
from bigbatch.core.text import escape_control_characters

_TEMPLATES = ("run.toml", "my_task.py")


def create_project(
    directory: Annotated[Path, Argument(metavar="[DIR]", help="Where to write the two files.")] = Path(),
) -> None:
    """Write a commented run file and task to start from."""
    if existing := [str(directory / name) for name in _TEMPLATES if os.path.lexists(directory / name)]:
        raise BigbatchError(
            f"{' and '.join(existing)} would be overwritten, so nothing was written. "
            "Pass another directory, as in: bigbatch init my-run"
        )
    for name in _TEMPLATES:
        write_atomically(directory / name, (files("bigbatch.cli") / "templates" / name).read_bytes())
    run_file, task = (shlex.quote(str(directory / name)) for name in _TEMPLATES)
    summary = f"Wrote {run_file} and {task}. They run as they are; put your own model and data in {task}."
    commands = f"  bigbatch train {run_file}\n  bigbatch advise {run_file} --batch-size 512"
    print(escape_control_characters(f"{summary}\n\n{commands}"))
