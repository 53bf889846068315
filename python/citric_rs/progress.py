"""Progress bars for the slow stages of a first load."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

# A load that ends sooner shows nothing, and does not pay for importing tqdm.
_QUIET_SECONDS = 0.5


@contextmanager
def bars() -> Iterator[Callable[[str, int, int], None] | None]:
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
