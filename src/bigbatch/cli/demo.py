"""`bigbatch demo`."""

from typing import Annotated

from typer import Option

from bigbatch.cli.advise import emit_advice
from bigbatch.cli.options import DEFAULT_OUT, DataDir, Device, Fresh, Json, Out
from bigbatch.cli.output import enter_command_context

TASK = {"name": "An MLP on MNIST-1D", "model": "mlp", "data": "mnist1d"}
BASELINE = {"batch_size": 50, "epochs": 20, "optimizer": {"name": "adamw", "lr": 3e-3}, "schedule": "linear"}
RATIO = 16


def demo(
    seed: Annotated[int, Option(metavar="N", help="The first seed.")] = 0,
    out: Out = DEFAULT_OUT,
    data_dir: DataDir = None,
    device: Device = None,
    fresh: Fresh = False,
    as_json: Json = False,
) -> None:
    """Take a small network to 16 times its batch, in under a minute and with no download."""
    from bigbatch import adviser, zoo
    from bigbatch.core.recipe import Recipe

    with enter_command_context():
        task, recipe = zoo.build_task(zoo.TaskSpec.from_dict(TASK), data_dir=data_dir), Recipe(**BASELINE)
        advice = adviser.advise(task, recipe, RATIO * recipe.batch_size, seed=seed, out=out, device=device, fresh=fresh)
    emit_advice(advice, out / "reports" / "demo", as_json=as_json)
