"""The report of one training run."""

from bigbatch.report import numbers
from bigbatch.report.blocks import Block, Callout, Code, EndOfSummary, Heading, LazyFigure, Table, Title, build_report
from bigbatch.report.curves import format_metric_name, plot_learning_curves
from bigbatch.store import Result


@build_report.register
def _build_run_report(result: Result) -> list[Block]:
    length = f"{result.steps:,} steps, {result.examples:,} examples, {numbers.format_duration(result.seconds)}"
    blocks: list[Block] = [Title(f"Batch {result.recipe.batch_size}, seed {result.seed}", length)]
    if result.status == "diverged":
        remedy = "Lower the learning rate, or add a warm-up."
        blocks.append(Callout("The run diverged.", f"The loss diverged by step {result.steps:,}. {remedy}", "bad"))
    else:
        if result.status == "abandoned":
            blocks.append(Callout("A search pruned this run before it finished."))
        rows = [[format_metric_name(name), numbers.format_score(name, value)] for name, value in result.metrics.items()]
        blocks.append(Table(["Metric", "Value"], [*rows, ["Weight norm", numbers.format_number(result.weight_norm)]]))
    return [
        *blocks,
        EndOfSummary(),
        Code(result.recipe.toml(), "Recipe"),
        Heading("Learning curves"),
        LazyFigure(
            lambda: plot_learning_curves({f"batch {result.recipe.batch_size}": [result]}),
            "The training loss is the mean over the training batches. Large splits are sampled for the score.",
        ),
    ]
