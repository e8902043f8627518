"""Writes the manual's tables and figures from the result files. `make docs` runs it, and it needs no data.

A marker such as `<!-- gap-f1: Accuracy -->` is filled with that section of that run's report.
"""

import re
import tempfile
from functools import cache

import matplotlib

from benchmarks.page import replace_marked_section
from benchmarks.studies.runs import ROOT, RUNS, SMALL_SCALE
from bigbatch.report.blocks import Heading, LazyFigure, Note, Table, build_report
from bigbatch.study import built_in, load_study, run_study

PAGES = ("studies.md",)
UNTITLED = "table"


@cache
def load_result(name):
    run = RUNS[name]
    study = load_study(
        built_in(run.study), networks=[run.network], seeds=run.seeds, epochs=run.epochs, settings=run.settings
    )
    with tempfile.TemporaryDirectory() as out:
        result = run_study(study, out=out, results=ROOT / "benchmarks/studies" / name, device="cpu", train=False)
    sources = () if run.label == SMALL_SCALE else result.sources  # published results are for the full size
    return result.model_copy(update={"changes": (run.label,), "sources": sources})  # the page explains each label once


def get_section(name, title):
    heading, blocks = UNTITLED, []
    for block in build_report(load_result(name)):
        heading = block.text if isinstance(block, Heading) else heading
        blocks += [block] * (heading == title and isinstance(block, Table | Note | LazyFigure))
    if not blocks:
        raise LookupError(f"the report of {name} has no section {title!r}")
    return blocks


def format_markdown(block, figure):
    if isinstance(block, LazyFigure):
        return f"![{figure.stem.replace('-', ' ')}](figures/{figure.name})\n\n<sub>{block.caption}</sub>"
    if isinstance(block, Note):
        return f"<sub>{block.text}</sub>"
    alignments = ["---" if index < block.label_column_count else "---:" for index in range(len(block.header))]
    return "\n".join(f"| {' | '.join(row)} |".replace("*", r"\*") for row in (block.header, alignments, *block.rows))


def iter_sections(page):
    """Yield each marker of a page, with its Markdown and its figures."""
    for name, title in re.findall(r"<!-- ([\w-]+): (.+) -->", (ROOT / "docs" / page).read_text()):
        blocks = get_section(name, title)
        figure = ROOT / "docs" / "figures" / ("-".join(re.findall(r"\w+", f"{name} {title}".lower())) + ".svg")
        figures = [(figure, block) for block in blocks if isinstance(block, LazyFigure)]
        yield f"{name}: {title}", "\n\n".join(format_markdown(block, figure) for block in blocks), figures


def main():
    for page in PAGES:
        for marker, text, figures in iter_sections(page):
            replace_marked_section(page, marker, text)
            for path, block in figures:
                path.parent.mkdir(exist_ok=True)
                with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": marker}):
                    block.draw().savefig(path, metadata={"Creator": None, "Date": None})


if __name__ == "__main__":
    main()
