"""A flag for each parameter of a request."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from citric_rs import RequestError
from citric_rs.cli.options import Callback, given
from citric_rs.params import Params
from citric_rs.support import text_files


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


def _parameter(*flags: str, **settings: Any) -> Callable[[Callback], Callback]:
    """A flag for a field of `Params`, which keeps the default."""
    name = flags[0].removeprefix("--").replace("-", "_")
    if (default := getattr(Params, name)) not in (None, ()):
        settings["help"] = f"{settings.get('help', '')} Default: {default}.".lstrip()
    return click.option(*flags, name, **settings)


_FLAGS = (
    _parameter("--max-tokens", "-n", type=int, help="-1 is as many as fit."),
    _parameter("--temperature", "--temp", "-t", type=float, help="0 is greedy."),
    _parameter("--top-k", type=int, help="0 is off."),
    _parameter("--top-p", type=float),
    _parameter("--min-p", type=float),
    _parameter("--repetition-penalty", "--rep", type=float),
    _parameter("--presence-penalty", type=float),
    _parameter("--frequency-penalty", type=float),
    _parameter("--logit-bias", type=_biases, metavar="JSON", help='Such as {"198": -5}.'),
    _parameter("--seed", type=int),
    _parameter("--stop", multiple=True, help="End before this text. May be repeated."),
    click.option("--ignore-eos", is_flag=True, help="Carry on past end tokens."),
    _parameter("--logprobs", type=int, metavar="N", help="Report each token and N rivals."),
    _parameter("--speculate", "--spec", type=_draft_length, metavar="N", help="0 is off."),
    _parameter(
        "--json-schema", type=_json_or_file, metavar="JSON|FILE", help="The reply must fit it."
    ),
    _parameter("--regex", help="The reply must match it."),
    _parameter("--tools", type=_json_or_file, metavar="JSON|FILE", help="A list, as for OpenAI."),
    _parameter("--tool-choice", help="auto, none, required, or a tool's name."),
    _parameter("--parallel-tool-calls", type=bool, help="Whether a reply may make several."),
    _parameter("--template-args", type=_json_object, metavar="JSON", help="Template variables."),
)


def chosen(flags: dict[str, Any]) -> dict[str, Any]:
    """The parameters that these flags set."""
    params = given(flags)
    return params | {"max_tokens": None} if params.get("max_tokens") == -1 else params


def parameter_options(command: Callback) -> Callback:
    for flag in reversed(_FLAGS):
        command = flag(command)
    return command
