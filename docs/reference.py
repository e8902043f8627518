"""Prints api.md, the reference for every public name, from the docstrings. `make docs` runs it."""

import ast
import inspect
import re
import textwrap

import bigbatch as bb

TOPICS = {
    "Tasks and recipes": ("core",),
    "Training": ("training", "runtime"),
    "Scaling and advice": ("adviser",),
    "Advice inside your script": ("integrations", "trials"),
    "Measurements": ("measure",),
    "Components for your own loop": ("methods", "optim"),
    "Studies": ("study",),
    "Reports": ("report",),
}
# For these classes, only the listed members are for users. The others serve the rest of the package.
USER_MEMBERS = {
    "Advice": (
        "model",
        "speedup",
        "run_times",
        "stays",
        "needs_no_change",
        "headline",
        "summary",
        "pytorch",
        "run_file",
    ),
    "Objective": ("dimension", "loss", "gradient", "hvp", "on", "moved"),
    "Recipe": ("replace", "stretched", "total_examples", "toml", "from_optimizer"),
    "Task": ("build",),
}
SECTION = re.compile(r"^(?:Args|Attributes|Raises|Returns):\n((?: {4}.*\n?|\n)+)", re.MULTILINE)


def format_signature(name, function):
    """Format the signature as in the source, without annotations or `self`."""
    arguments = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0].args
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    call = f"{name}({re.sub(r'^(self|cls)(, /)?(, |$)', '', ast.unparse(arguments))})"
    return textwrap.fill(call, 110, subsequent_indent="    ")


def get_summary(docstring):
    return " ".join(inspect.cleandoc(docstring or "").split("\n\n")[0].split())


def format_docstring(docstring):
    """Format the summary and the documented arguments. The manual's other pages have the formulas and examples."""
    sections = "".join(map(textwrap.dedent, SECTION.findall(inspect.cleandoc(docstring or "") + "\n")))
    entries = re.findall(r"^(\S[^:\n]*): (.*(?:\n {4}.*)*)", sections, re.MULTILINE)
    items = "".join(f"\n- `{key}`: {' '.join(text.split())}" for key, text in entries)
    return f"{get_summary(docstring)}\n{items}".strip()


def format_entry(name):
    value = getattr(bb, name)
    function = vars(value).get("__init__") if inspect.isclass(value) else value
    parts = [f"### {name}"]
    if inspect.isfunction(function) and function.__code__.co_filename.endswith(".py"):
        parts.append(f"```py\n{format_signature(f'bb.{name}', function)}\n```")
    parts.append(format_docstring(value.__doc__))
    members = vars(value).items() if inspect.isclass(value) else ()
    for member_name, member in members:
        if member_name not in USER_MEMBERS.get(name, (member_name,)):
            continue
        method = getattr(member, "__func__", member)
        if member_name[0] != "_" and (inspect.isfunction(method) or hasattr(member, "__get__")) and member.__doc__:
            heading = format_signature(member_name, method) if inspect.isfunction(method) else member_name
            parts.append(f"**`.{' '.join(heading.split())}`** {get_summary(method.__doc__)}")
    return "\n\n".join(parts)


def build_page():
    parts = [
        "# API reference",
        "Every name of `import bigbatch as bb`. `make docs` writes this page from the docstrings.",
        "`help(bb.NAME)` adds the formulas, references and examples.",
    ]
    for topic, packages in TOPICS.items():
        names = [name for name in bb.__all__ if getattr(bb, name).__module__.split(".")[1] in packages]
        parts += [f"## {topic}", *map(format_entry, sorted(names, key=str.lower))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(build_page(), end="")
