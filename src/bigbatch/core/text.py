"""Formatting of user-supplied names, errors and metrics."""

import re


def escape_control_characters(text: object) -> str:
    """Escape control characters, which a terminal would otherwise interpret."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", str(text))


def get_first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def is_fraction(metric: str) -> bool:
    """Accuracies are fractions in Python and JSON, and percentages on screen."""
    return metric.endswith("accuracy")
