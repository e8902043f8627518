"""Errors caused by the user's input or environment."""

from collections.abc import Iterable
from difflib import get_close_matches


class BigbatchError(ValueError):
    """An error in the input or the environment. The message states the cause and the fix.

    The command line prints it without a traceback and exits 2.
    """


def make_unknown_name_error(kind: str, name: object, valid_names: Iterable[str]) -> BigbatchError:
    """Build the error for a `name` that is not in `valid_names`, suggesting the closest match."""
    names = sorted(valid_names)
    matches = get_close_matches(str(name).lower(), names, n=1)
    suggestion = f" Did you mean {matches[0]!r}?" if matches else ""
    return BigbatchError(f"unknown {kind} {name!r}.{suggestion} Choose from: {', '.join(names)}.")
