"""The text files beside a model's weights."""

import json
from pathlib import Path
from typing import Any

from citric_rs.errors import ModelError


def read_text(file: Path) -> str | None:
    try:
        return file.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {file}: {error}") from error


def read_json(file: Path) -> dict[str, Any]:
    text = read_text(file)
    try:
        value = {} if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{file} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ModelError(f"{file} must hold a JSON object")
    return value
