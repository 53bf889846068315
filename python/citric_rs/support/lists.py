"""The lists that a call takes, and errors that say which of their items is at fault."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from citric_rs.errors import CitricError, RequestError
from citric_rs.support.converters import shown


def listed(items: Any, refusal: str) -> list[Any]:
    """A lone string or dict is iterable too, but never what was meant."""
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise RequestError(refusal)
    return list(items)


@contextmanager
def at_index(noun: str, index: int) -> Iterator[None]:
    try:
        yield
    except CitricError as error:
        error.args = (f"{noun} at index {index}: {error}",)
        raise


def checked_choices(given: Any) -> list[str]:
    choices = listed(given, f"choices must be a list of strings, not {shown(given)}")
    if not choices:
        raise RequestError("choices is empty; give the texts to choose between")
    for choice in choices:
        if not isinstance(choice, str) or not choice:
            raise RequestError(f"each choice must be a string with some text, not {shown(choice)}")
    ((commonest, count),) = Counter(choices).most_common(1)
    if count > 1:
        raise RequestError(f"choices has {shown(commonest)} {count} times; give each choice once")
    return choices


def checked_overrides(each: Any, prompts: int) -> list[Mapping[str, Any]]:
    overrides = listed(each, "each must be a list that has a dict of parameters for each prompt")
    if len(overrides) != prompts:
        raise RequestError(
            f"each has {len(overrides)} items for {prompts} prompts; give one dict for each prompt"
        )
    for index, own in enumerate(overrides):
        if not isinstance(own, Mapping):
            raise RequestError(f"each[{index}] must be a dict of parameters, not {shown(own)}")
    return overrides
