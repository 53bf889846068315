"""Settings that come from environment variables."""

import os
from pathlib import Path

from citric_rs.errors import RequestError


def cache_dir() -> Path:
    """The folder for packed weights and sketches."""
    if folder := os.environ.get("CITRIC_CACHE"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "citric-rs"


def threads() -> int | None:
    """The number of workers that CITRIC_THREADS asks for, if it is set."""
    value = os.environ.get("CITRIC_THREADS", "").strip()
    if not value:
        return None
    if not value.isdecimal() or int(value) == 0:
        raise RequestError(f"CITRIC_THREADS must be a positive integer, not {value!r}")
    return int(value)
