"""Progress bars for slow work."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

# A load that ends sooner shows nothing, and does not pay for importing tqdm.
_QUIET_SECONDS = 0.5

Progress = Callable[[str, int, int], None]
"""Hears a stage's name, the work done and the work in all."""


def silent(stage: str, done: int, total: int) -> None:
    """The `Progress` of a caller who wants none."""


@contextmanager
def bars() -> Iterator[Progress | None]:
    """A callback `(stage, done, total)` that draws on standard error; None off a terminal."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield None
        return

    start = monotonic()
    bar: Any = None

    def report(stage: str, done: int, total: int) -> None:
        nonlocal bar
        if monotonic() - start < _QUIET_SECONDS:
            return
        if bar is None or bar.desc != stage:
            from tqdm import tqdm

            if bar is not None:
                bar.close()
            layout = "{l_bar}{bar}| {elapsed}<{remaining}"
            bar = tqdm(desc=stage, initial=done, total=total, leave=False, bar_format=layout)
        bar.update(done - bar.n)

    try:
        yield report
    finally:
        if bar is not None:
            bar.close()


@contextmanager
def counter(total: int, unit: str) -> Iterator[Callable[[], object]]:
    """A callback that moves a bar on by one. It is drawn on a terminal and in a notebook."""
    from tqdm.auto import tqdm

    is_seen = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    with tqdm(total=total, unit=unit, disable=not is_seen) as bar:
        yield bar.update
