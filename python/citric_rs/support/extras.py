"""Imports that only an extra of this package provides."""

from collections.abc import Iterator
from contextlib import contextmanager

from citric_rs.errors import CitricError


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Turns a failed import into advice."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise CitricError(
            f"this needs the package {error.name}; run: pip install 'citric-rs[{extra}]'"
        ) from error
