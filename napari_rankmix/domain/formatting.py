"""Formatting of lists, counts and intervals for messages."""

from collections.abc import Iterable


def format_truncated_list(names: Iterable[str], max_count: int = 5) -> str:
    """Join the first `max_count` of `names` with commas, and append the number omitted."""
    items = list(names)
    return ", ".join(items[:max_count]) + (f" and {len(items) - max_count} more" if len(items) > max_count else "")


def format_count(count: int, noun: str) -> str:
    """Return `count` with `noun` pluralized, such as "1 slide" or "1,200 slides"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_interval(estimate: list[float] | None, sign: str = "") -> str:
    """Format [estimate, low, high] with three decimals, or four where three would show equal bounds."""
    if estimate is None:
        return "undefined"
    decimal_count = 3 if round(estimate[1], 3) != round(estimate[2], 3) else 4
    value, low, high = (f"{number:{sign}.{decimal_count}f}" for number in estimate)
    return f"{value} ({low} to {high})"
