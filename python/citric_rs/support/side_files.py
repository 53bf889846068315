"""The text files beside a model's weights."""

import json
from pathlib import Path
from typing import Any

from citric_rs.errors import ModelError, RequestError
from citric_rs.support import text_files


def read_text(file: Path) -> str | None:
    """None if there is no such file."""
    try:
        return text_files.read(file) if file.exists() else None
    except (RequestError, OSError) as error:
        raise ModelError(str(error)) from error


def read_json(file: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    text = read_text(file)
    try:
        value = {} if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{file} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ModelError(f"{file} must hold a JSON object")
    return value
