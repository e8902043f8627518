"""Number formatting."""

import math

from bigbatch.core.text import is_fraction

MISSING = "-"


def format_number(value: float | None, digits: int = 3) -> str:
    """Format with `digits` significant digits. Large values below 1e9 are written in full."""
    if value is None:
        return MISSING
    if not math.isfinite(value):
        return "not finite"
    return f"{value:,.0f}" if 10**digits - 0.5 <= abs(value) < 1e9 else f"{value:.{digits}g}"


def format_score(metric: str, value: float | None) -> str:
    is_percentage = is_fraction(metric) and value is not None and math.isfinite(value)
    return f"{value:.2%}" if is_percentage else format_number(value, 4)


def format_duration(seconds: float) -> str:
    for unit, unit_seconds, limit in (("s", 1, 120), ("min", 60, 7200)):
        if seconds < limit:
            return f"{format_number(seconds / unit_seconds, 2)} {unit}"
    return f"{format_number(seconds / 3600, 2)} h"
