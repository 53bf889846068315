"""A job's output. It is its own record of progress: each whole record is a finished row."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from itertools import chain
from pathlib import Path
from typing import IO

from filelock import lock_descriptor

from citric_rs.errors import CitricError, RequestError
from citric_rs.jobs.layouts import Layout
from citric_rs.jobs.rows import Record, Row

_MOST_PEEKED_BYTES = 1 << 26


class Output:
    def __init__(self, name: str, file: IO[bytes], layout: Layout) -> None:
        self.name, self._file, self._layout = name, file, layout
        self.rows = self.failures = self.cuts = 0

    def skip_finished(self, rows: Iterator[Row]) -> Iterator[Row]:
        """The rows that have no record yet. Drops a last record that was cut short."""
        layout, end, unfinished = self._layout, 0, []
        # Windows lets only the descriptor that holds the lock read the file.
        with open(self._file.fileno(), "rb", closefd=False) as lines:
            lines.seek(0)
            if not layout.header.startswith(lines.read(len(layout.header))):
                raise self._stranger(f"the header of {self.name} has other columns")
            for data, is_whole in layout.split(lines):
                row = next(rows, None)
                if not is_whole and layout.may_begin(data, row):
                    unfinished = [row] if row else []
                elif is_whole and row and (record := layout.decode(data, row)) is not None:
                    self._count(record)
                    end = lines.tell()
                else:
                    place = f"{'row' if layout.header else 'line'} {self.rows + 1} of {self.name}"
                    raise self._stranger(f"{place} does not answer that row of the input")
        self._file.truncate(end)
        return chain(unfinished, rows)

    def write(self, record: Record) -> None:
        # The header waits for a record, so a job that fails to start leaves nothing in the way.
        line = (b"" if self.rows else self._layout.header) + self._layout.encode(record)
        try:
            while line:
                line = line[self._file.write(line) :]
            self._file.flush()
        except BrokenPipeError:  # The reader has all that it wants, and `click` ends quietly.
            raise
        except OSError as error:
            raise CitricError(
                f"cannot write {self.name}: {error.strerror}. Its {self.rows} rows are kept; "
                "make room, and go on with --resume"
            ) from error
        self._count(record)

    def _count(self, record: Record) -> None:
        self.rows += 1
        self.failures += "error" in record
        self.cuts += record.get("finish_reason") == "length"

    def _stranger(self, sign: str) -> RequestError:
        return RequestError(f"{sign}, so this is another job's output; choose another --output")


def first_json_record(path: Path) -> Record | None:
    """None unless `path` begins as JSON Lines. Empty if its first record was cut short."""
    line = b""
    if path.is_file():
        with suppress(OSError), path.open("rb") as file:
            line = file.readline(_MOST_PEEKED_BYTES)
    try:
        return dict(json.loads(line)) if line.startswith(b"{") else None
    except (ValueError, RecursionError):
        return {}


def standard(layout: Layout) -> Output:
    return Output("standard output", sys.stdout.buffer, layout)


@contextmanager
def opened(path: Path, layout: Layout, *, resume: bool) -> Iterator[Output]:
    if resume and path.exists() and not path.is_file():
        raise RequestError(f"{path} is no plain file, so it cannot be resumed; leave --resume out")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = FileIO(path, "a+" if resume else "a")
    except OSError as error:
        raise RequestError(
            f"cannot write {path}: {error.strerror}; choose another --output"
        ) from error
    with file:
        if path.is_file():
            if not lock_descriptor(file.fileno(), blocking=False):
                raise RequestError(f"another job is writing {path}; wait for it")
            if file.tell() and not resume:
                raise RequestError(
                    f"{path} exists already; add --resume, or choose another --output"
                )
        yield Output(str(path), file, layout)
