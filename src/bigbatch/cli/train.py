"""`bigbatch train`."""

from typing import Annotated

from typer import Option

from bigbatch.cli.options import DEFAULT_OUT, DataDir, Device, Fresh, Json, Out, RunFilePath
from bigbatch.cli.output import emit_result, enter_command_context


def train_recipe(
    run_file: RunFilePath,
    seed: Annotated[int, Option(metavar="N", help="The seed of the initial weights and the data order.")] = 0,
    chunk: Annotated[int | None, Option(min=1, metavar="N", help="The maximum micro-batch size.")] = None,
    compile: Annotated[bool | None, Option(help="Use torch.compile. By default, for long runs on a GPU.")] = None,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Also write the curves for TensorBoard.")] = False,
    out: Out = DEFAULT_OUT,
    data_dir: DataDir = None,
    device: Device = None,
    fresh: Fresh = False,
    as_json: Json = False,
) -> None:
    """Train a run file's recipe on its task. An interrupted run resumes."""
    from bigbatch import training, zoo
    from bigbatch.runtime.tuning import Speed

    with enter_command_context():
        task, recipe = zoo.load_run_file(run_file, data_dir=data_dir)
        speed = Speed(chunk=chunk, compile=compile)
        run = training.train(
            task, recipe, seed=seed, out=out, device=device, fresh=fresh, speed=speed, tensorboard=tensorboard
        )
    emit_result(run.result, as_json=as_json, run_dir=run.directory and run.directory.resolve())
