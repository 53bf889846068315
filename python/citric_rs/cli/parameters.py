"""A flag for each parameter of a request."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from citric_rs import RequestError
from citric_rs.cli.options import Callback, given
from citric_rs.params import DECLARED, Params
from citric_rs.support import converters, text_files


def _draft_length(text: str) -> int | str:
    if text != "auto" and not text.isdecimal():
        raise click.BadParameter(f"{text!r} is neither auto nor a number of tokens")
    return text if text == "auto" else int(text)


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise click.BadParameter(f"{text!r} is not a JSON object")


def _biases(text: str) -> dict[int, float]:
    biases = _json_object(text)
    if not all(token.isdecimal() for token in biases):
        raise click.BadParameter(f"the keys of {text} must be token ids")
    return {int(token): bias for token, bias in biases.items()}


def _json_or_file(text: str) -> Any:
    try:
        is_inline = text.lstrip().startswith(("{", "["))
        return json.loads(text if is_inline else text_files.read(Path(text).expanduser()))
    except RequestError as error:
        raise click.BadParameter(str(error)) from error
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"{text!r} is not JSON: {error}") from error


# How a flag is read, by the converter of its parameter. For any other converter it is a string.
_READERS: dict[converters.Converter, dict[str, Any]] = {
    converters.integer: {"type": int},
    converters.optional_integer: {"type": int},
    converters.number: {"type": float},
    converters.boolean: {"type": bool},
    converters.stop_strings: {"multiple": True},
    converters.draft_length: {"type": _draft_length, "metavar": "N"},
    converters.biases: {"type": _biases, "metavar": "JSON"},
    converters.variables: {"type": _json_object, "metavar": "JSON"},
    converters.json_schema: {"type": _json_or_file, "metavar": "JSON|FILE"},
    converters.tool_list: {"type": _json_or_file, "metavar": "JSON|FILE"},
}


def _flag(name: str) -> Callable[[Callback], Callback]:
    """The flag shows its parameter's default, but leaves it to `Params` to apply."""
    declared, default = DECLARED[name], getattr(Params, name)
    spellings = [f"--{name.replace('_', '-')}", *declared.aliases]
    if default is False:
        return click.option(*spellings, name, is_flag=True, help=declared.help)
    help = declared.help if default in (None, ()) else f"{declared.help} Default: {default}."
    return click.option(*spellings, name, help=help.lstrip(), **_READERS.get(declared.convert, {}))


def chosen(flags: dict[str, Any]) -> dict[str, Any]:
    """The parameters that these flags set."""
    params = given(flags)
    return params | {"max_tokens": None} if params.get("max_tokens") == -1 else params


def parameter_options(command: Callback) -> Callback:
    for name in reversed(DECLARED):
        command = _flag(name)(command)
    return command
