"""Chat messages to token ids, through a model's Jinja template."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2

from citric_rs import sandbox
from citric_rs.errors import ModelError, RequestError
from citric_rs.tokenizer import Tokenizer

Message = Mapping[str, Any]


def encode(
    template: str,
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    variables: Mapping[str, Any] | None = None,
) -> list[int]:
    """The prompt for the assistant's next turn. Only the template can write control tokens."""
    if variables and "messages" in variables:
        raise RequestError("template_args cannot hold 'messages': pass them as the prompt")
    chat = [_checked(index, message) for index, message in enumerate(messages)]
    given = _plain({"messages": chat, **(variables or {})}, tokenizer.escape)
    return tokenizer.encode_prompt(render(template, tokenizer.named_tokens | given))


def render(template: str, variables: Mapping[str, Any]) -> str:
    """Renders as `transformers` does. Templates come with downloads, so they run in a sandbox."""
    defaults = {
        "add_generation_prompt": True,
        "tools": None,
        "documents": None,
        "raise_exception": _refuse,
        "strftime_now": _strftime_now,
    }
    try:
        return sandbox.render(template, {**defaults, **variables})
    except RequestError:
        raise
    except (jinja2.TemplateSyntaxError, jinja2.TemplateRuntimeError, RecursionError) as error:
        raise ModelError(
            f"the chat template cannot be run: {error}. Load the model with another "
            "chat_template, or give the prompt as a string"
        ) from error
    except Exception as error:  # A template is a program, and may fail in any way.
        raise RequestError(f"the chat template fails on these messages: {error}") from error


def _checked(index: int, message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"message {index} must be a dict with a 'role' and a 'content'")
    checked = {key: value for key, value in message.items() if value is not None}
    content = checked.get("content")
    if isinstance(content, list | tuple):
        checked["content"] = "".join(_text_of(index, part) for part in content)
    elif not isinstance(content, str) and not (content is None and "tool_calls" in checked):
        raise RequestError(f"the 'content' of message {index} must be a string, not {content!r}")
    if calls := checked.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise RequestError(f"the 'tool_calls' of message {index} must be a list")
        checked["tool_calls"] = [_tool_call(index, call) for call in calls]
    checked.setdefault("content", "")
    return checked


def _tool_call(index: int, call: Any) -> dict[str, Any]:
    """Templates want OpenAI's shape, but with the arguments as a dict."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f"each tool call of message {index} must have a 'name' and 'arguments'")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise RequestError(
                f"a tool call of message {index} has arguments that are not JSON: {error}"
            ) from error
    named = {"id": call["id"]} if "id" in call else {}
    return {
        **named,
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _text_of(index: int, part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise RequestError(
        f"message {index} has a part that is not text; only {{'type': 'text', 'text': ...}} is read"
    )


def _plain(value: Any, escape: Callable[[str], str]) -> Any:
    """A copy made of JSON's types, which have no methods that a template could misuse."""
    if isinstance(value, str):
        return escape(value)
    if isinstance(value, Mapping):
        return {_plain(key, escape): _plain(item, escape) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, escape) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    raise RequestError(f"a chat template takes only JSON values, not a {type(value).__name__}")


def _refuse(message: str) -> NoReturn:
    raise RequestError(f"the chat template refuses these messages: {message}")


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)
