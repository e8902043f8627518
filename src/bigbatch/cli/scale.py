"""`bigbatch scale`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from bigbatch.cli.options import DataDir, Json, RunFilePath
from bigbatch.cli.output import emit_result, enter_command_context


def scale(
    run_file: RunFilePath,
    batch_size: Annotated[int, Option(metavar="N", help="The new batch size, larger or smaller.")],
    rule: Annotated[
        str, Option(metavar="NAME", help="auto, or a rule for the learning rate alone: linear, sqrt or constant-noise.")
    ] = "auto",
    warmup: Annotated[float | None, Option(metavar="FRACTION", help="Instead of the rule's own warm-up.")] = None,
    data_size: Annotated[
        int | None, Option(min=1, metavar="N", help="Training examples. By default, the data is read and counted.")
    ] = None,
    write: Annotated[Path | None, Option(metavar="FILE", help="Also write the scaled run file here.")] = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Scale a recipe to another batch size by rule, at once, and say what changed and why."""
    from bigbatch import zoo
    from bigbatch.adviser.export import format_run_file
    from bigbatch.adviser.scaling import explain_scale
    from bigbatch.core.datasets import StreamData
    from bigbatch.core.files import write_atomically
    from bigbatch.runtime.progress import log_message
    from bigbatch.zoo.tasks import resolve_paths

    with enter_command_context():
        run = zoo.RunFile.from_toml_file(run_file)
        table = resolve_paths(run.task, data_dir, run_file.parent).dump_non_defaults()
        if data_size is None:
            try:
                task = zoo.build_task(run.task, data_dir=data_dir, base_directory=run_file.parent, download=False)
            except zoo.DataUnavailable:
                log_message(
                    "The data is not on this machine, so its size is unknown. You can give it with --data-size."
                )
            else:
                train = task.splits["train"]
                data_size = None if isinstance(train, StreamData) else train.size
        scaling = explain_scale(run.recipe, batch_size, rule=rule, data_size=data_size, warmup=warmup)
        paths = {"run_file": write_atomically(write, format_run_file(table, scaling.recipe)).resolve()} if write else {}
    emit_result(scaling, as_json=as_json, **paths)
