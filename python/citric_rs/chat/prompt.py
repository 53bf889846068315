"""Chat messages to token ids, through a model's Jinja template."""

import reprlib
import secrets
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2

from citric_rs.chat import plain_tools, sandbox
from citric_rs.chat.calls.plain import Plain
from citric_rs.chat.format import ChatFormat
from citric_rs.chat.messages import checked_chat, for_template, write_into_content
from citric_rs.errors import CitricError, ModelError, RequestError
from citric_rs.support import json_values
from citric_rs.text.tokenizer import Tokenizer, restore_escapes

MOST_VALUES = 200_000

_ROLES = ("system", "user", "assistant", "tool")
# Text that is looked for in a template's output. No client can guess it.
_MARK = str(secrets.randbits(128))

Message = Mapping[str, Any]


def encode_chat(
    chat_format: ChatFormat,
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    variables: Mapping[str, Any] | None = None,
    now: datetime | None = None,
) -> list[int]:
    """The prompt for the assistant's next turn. Only the template can write control tokens."""
    if (template := chat_format.template) is None:
        raise RequestError(
            "this model has no chat template; give the prompt as a string, "
            "or load the model with a chat_template"
        )
    if variables and "messages" in variables:
        raise RequestError("template_args cannot hold 'messages': pass them as the prompt")
    given, chat = dict(variables or {}), checked_chat(messages)
    tools, is_open = given.pop(Plain.VARIABLE, ()), given.pop("continue_final_message", False)
    _check_size({"messages": chat, **given} | ({"tools": tools} if tools else {}))
    if is_open:
        _mark_end(chat[-1])
        given["add_generation_prompt"] = False
    if tools or (not chat_format.shows_calls and any("tool_calls" in it for it in chat)):
        chat = list(plain_tools.with_calls_as_text(chat))
    if tools:
        plain_tools.describe(chat, tools, has_system_role=_has_system_role(template))
    given["messages"] = for_template(chat_format, chat)
    given = tokenizer.named_tokens | _plain(given, tokenizer.escape)
    write_into_content(chat_format, given["messages"])
    if now is not None:
        given["strftime_now"] = lambda format: now.strftime(format)
    text = render_chat(template, given)
    _check_roles(template, given, text)
    return tokenizer.encode_prompt(restore_escapes(_before_mark(text) if is_open else text))


def render_chat(template: str, variables: Mapping[str, Any]) -> str:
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


def _mark_end(last: dict[str, Any]) -> None:
    if last["role"] != "assistant" or "tool_calls" in last:
        raise RequestError(
            "continue_final_message needs the last message to be an assistant's, without tool "
            "calls; add the start of the reply as such a message"
        )
    last["content"] += _MARK


def _before_mark(text: str) -> str:
    opened, mark, _ = text.partition(_MARK)
    if not mark:
        raise RequestError(
            "continue_final_message cannot be used, since the chat template leaves out the last "
            "message; give the prompt as a string"
        )
    return opened


@lru_cache(maxsize=16)
def _has_system_role(template: str) -> bool:
    """Some templates refuse a system message, and others drop it."""
    chat = [{"role": "system", "content": _MARK}, {"role": "user", "content": "Hello"}]
    try:
        return _MARK in render_chat(template, {"messages": chat, "bos_token": "", "eos_token": ""})
    except CitricError:
        return False


def _check_roles(template: str, variables: Mapping[str, Any], text: str) -> None:
    """Many templates pass over a role that they do not know, such as `User`, without a word."""
    messages = variables["messages"]
    if not (odd := {it["role"] for it in messages} - set(_ROLES)):
        return
    changed = [
        it | {"content": f"?{it['content']}"} if it["role"] in odd else it for it in messages
    ]
    if render_chat(template, {**variables, "messages": changed}) == text:
        raise RequestError(
            f"the chat template leaves out messages whose role is {reprlib.repr(min(odd))}; "
            f"use one of {', '.join(_ROLES)}"
        )


def _check_size(variables: Mapping[str, Any]) -> None:
    count = 0
    for name, value in variables.items():
        for depth in json_values.depths(value):
            count += 1
            if depth > json_values.MOST_DEPTH:
                raise RequestError(
                    f"{name!r} holds a value that is nested more than {json_values.MOST_DEPTH} "
                    "deep; flatten it, or pass it as a string"
                )
            if count > MOST_VALUES:
                raise RequestError(
                    "the prompt is too long: its messages, tools and template_args hold more than "
                    f"{MOST_VALUES:,} JSON values; send fewer"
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
