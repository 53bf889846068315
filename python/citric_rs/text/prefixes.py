"""Searches among sorted strings."""

import bisect
import os
import re
from collections.abc import Sequence
from itertools import groupby

# Far more than real vocabularies need, and far less than Python's limit on recursion.
_MOST_BRANCHINGS = 32


def is_start_of_any(text: str, in_order: Sequence[str]) -> bool:
    """Whether one of these sorted strings goes on from `text`. If so, the next in order does."""
    after = bisect.bisect(in_order, text)
    return after < len(in_order) and in_order[after].startswith(text)


def longest_of(spellings: Sequence[str], depth: int = 0) -> str:
    """A pattern for the longest of these sorted, distinct spellings.

    It branches as a trie does, so that thousands like `<unused42>` are as quick to seek as a few.
    """
    if len(spellings) == 1 or depth == _MOST_BRANCHINGS:
        return "|".join(map(re.escape, reversed(spellings)))
    shared = os.path.commonprefix(spellings)  # noqa: RUF071
    rests = (spelling[len(shared) :] for spelling in spellings)
    branches = [
        longest_of(list(group), depth + 1) for _, group in groupby(rests, lambda it: it[:1])
    ]
    return f"{re.escape(shared)}(?:{'|'.join(reversed(branches))})"
