"""Checks on JSON values that come from outside: from a user, a file or a model."""

from collections.abc import Iterator, Mapping
from typing import Any

# Templates, encoders and pickles all recurse into a value, and Python's stack is short.
MOST_DEPTH = 100


def depths(value: Any) -> Iterator[int]:
    """How many lists and dicts lie around `value` and each value within it. Never recurses."""
    pending = [(value, 0)]
    while pending:
        value, depth = pending.pop()
        yield depth
        if isinstance(value, Mapping):
            pending += ((item, depth + 1) for item in value.values())
        elif isinstance(value, list | tuple):
            pending += ((item, depth + 1) for item in value)


def is_deeper(value: Any, most: int) -> bool:
    return any(depth > most for depth in depths(value))
