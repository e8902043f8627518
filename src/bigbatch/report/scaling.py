"""The report of a scaled recipe."""

from bigbatch.adviser.scaling import Scaling
from bigbatch.report.blocks import Block, Code, Table, Text, Title, build_report


@build_report.register
def _build_scaling_report(scaling: Scaling) -> list[Block]:
    rule = "The default rule" if scaling.rule == "auto" else f"The {scaling.rule} rule"
    rows = [[change.setting, change.old, change.new, change.reason] for change in scaling.changes]
    return [
        Title(f"From batch {scaling.original.batch_size:,} to {scaling.recipe.batch_size:,}", f"{rule}, unverified"),
        Table(["Setting", "Was", "Now", "Why"], rows, label_column_count=4) if rows else Text("Nothing changes."),
        *map(Text, scaling.warnings),
        Code(scaling.recipe.toml(), "Recipe"),
    ]
