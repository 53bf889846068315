"""A job's output. It is its own record of progress: each whole line is a finished row."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import IO

from filelock import lock_descriptor

from citric_rs.errors import CitricError, RequestError
from citric_rs.jobs.rows import Record, Row


class Output:
    def __init__(self, name: str, file: IO[bytes]) -> None:
        self.name, self._file = name, file
        self.rows = self.failures = self.cuts = 0

    def skip_finished(self, rows: Iterator[Row]) -> None:
        """Takes the rows that have their record, and drops a last line that was cut short."""
        end = 0
        # Windows lets only the descriptor that holds the lock read the file.
        with open(self._file.fileno(), "rb", closefd=False) as lines:
            lines.seek(0)
            for line in lines:
                if not line.endswith(b"\n"):
                    break
                if (record := _record_for(line, next(rows, None))) is None:
                    raise RequestError(
                        f"line {self.rows + 1} of {self.name} does not answer that row of the "
                        "input, so this is another job's output; choose another --output"
                    )
                self._count(record)
                end += len(line)
        self._file.truncate(end)

    def write(self, record: Record) -> None:
        # A surrogate becomes its JSON escape.
        line = _as_json(record).encode(errors="backslashreplace") + b"\n"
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


def _as_json(record: Record) -> str:
    """JSON has no NaN and no infinity, so they become null."""
    try:
        return json.dumps(record, ensure_ascii=False, allow_nan=False)
    except ValueError:
        return _as_json(json.loads(json.dumps(record), parse_constant=lambda _: None))


def _record_for(line: bytes, row: Row | None) -> Record | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if row is None or not isinstance(record, dict) or not record.keys() & {"text", "error"}:
        return None
    expected = row.failure(record["error"]) if "error" in record else row.passed_through()
    # Version 0.1.0 took a cell's quotes for part of the prompt.
    if row.cell is not None and record.get("prompt") == row.cell:
        expected["prompt"] = row.cell
    found = {key: record.get(key) for key in expected}
    return record if _as_json(found) == _as_json(expected) else None


def standard() -> Output:
    return Output("standard output", sys.stdout.buffer)


@contextmanager
def opened(path: Path, *, resume: bool) -> Iterator[Output]:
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
        yield Output(str(path), file)
