"""Chat messages as users and clients send them, put in the shape that templates read."""

import hashlib
import json
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import takewhile
from typing import Any

from citric_rs.chat.calls.lfm2 import Lfm2
from citric_rs.chat.format import REASONING_KEYS, ChatFormat
from citric_rs.errors import RequestError
from citric_rs.outputs import Completion

MOST_MESSAGES = 10_000

Message = dict[str, Any]

# The fields of a `Completion` that are about the reply, and no part of it.
_BOOKKEEPING_KEYS = ("token_ids", "finish_reason", "logprobs", "stats")


def checked_chat(messages: Sequence[Any]) -> list[Message]:
    """Copies of `messages` in one shape, whose content is a string."""
    if len(messages) > MOST_MESSAGES:
        raise RequestError(
            f"the prompt is too long: it has {len(messages):,} messages, and the limit is "
            f"{MOST_MESSAGES:,}; leave out the oldest"
        )
    return [_checked(index, message) for index, message in enumerate(messages)]


def for_template(chat_format: ChatFormat, chat: list[Message]) -> list[Message]:
    """Lays a checked chat out so that the format's template takes it."""
    for message in chat:
        _place_reasoning(chat_format, message)
    if chat_format.call_id_length:
        _resize_ids(chat, chat_format.call_id_length)
    return list(_one_call_a_turn(chat)) if chat_format.has_one_call_a_turn else chat


def write_into_content(chat_format: ChatFormat, chat: Sequence[Message]) -> None:
    """LFM's earlier templates read only `content`, and expect a reply there as it was written.

    This adds control tokens, so `chat` must have been escaped already.
    """
    form, thinking, source = chat_format.call_form, chat_format.thinking, chat_format.template or ""
    if not isinstance(form, Lfm2) or "tool_calls" in source:
        return
    for message in chat:
        if (reasoning := _reasoning(message)) and thinking and thinking.closer in source:
            message["content"] = thinking.opening + reasoning + thinking.closer + message["content"]
        if calls := message.get("tool_calls"):
            message["content"] += form.write([call["function"] for call in calls])


def _reasoning(message: Message) -> str:
    found = (message.get(key) for key in REASONING_KEYS if message["role"] == "assistant")
    return next((it for it in found if it and isinstance(it, str)), "")


def _place_reasoning(chat_format: ChatFormat, message: Message) -> None:
    """Puts it where the template looks for it."""
    reasoning, text = _reasoning(message), message["content"]
    if chat_format.has_channels and "tool_calls" in message:
        # gpt-oss's template has one place for whatever comes before a call.
        message |= {"thinking": "\n\n".join(filter(None, (reasoning, text))), "content": ""}
    elif reasoning and chat_format.has_thinking_parts:
        thought = {"type": "thinking", "thinking": reasoning}
        message["content"] = [thought, {"type": "text", "text": text}]
    elif reasoning:
        message |= {key: message.get(key) or reasoning for key in chat_format.reasoning_keys}


def _checked(index: int, message: Any) -> Message:
    if isinstance(message, Completion):
        message = {"role": "assistant", **asdict(message)}
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"message {index} must be a dict with a 'role' and a 'content'")
    checked = {key: value for key, value in message.items() if value is not None}
    if checked["role"] == "assistant":
        checked = {key: value for key, value in checked.items() if key not in _BOOKKEEPING_KEYS}
        checked.setdefault("content", checked.pop("text", ""))
    elif "tool_calls" in checked:
        checked.setdefault("content", "")

    content = checked.get("content")
    if isinstance(content, list | tuple):
        checked["content"] = "\n".join(filter(None, (_text_of(index, part) for part in content)))
    elif not isinstance(content, str):
        raise RequestError(
            f"the 'content' of message {index} must be a string, not {reprlib.repr(content)}"
        )
    if calls := checked.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise RequestError(f"the 'tool_calls' of message {index} must be a list")
        checked["tool_calls"] = [_tool_call(index, call) for call in calls]
    return checked


def _text_of(index: int, part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise RequestError(
        f"message {index} has a part that is not text; only {{'type': 'text', 'text': ...}} is read"
    )


def _tool_call(index: int, call: Any) -> dict[str, Any]:
    """Templates want OpenAI's shape, but with the arguments as a dict."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f"each tool call of message {index} must have a 'name' and 'arguments'")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments) or {}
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


def _resize_ids(chat: Sequence[Message], length: int) -> None:
    for message in chat:
        calls = message.get("tool_calls", ())
        for owner, key in [(message, "tool_call_id"), *((call, "id") for call in calls)]:
            if isinstance(id_ := owner.get(key), str) and len(id_) != length:
                owner[key] = hashlib.sha256(ascii(id_).encode()).hexdigest()[:length]


def _one_call_a_turn(chat: Sequence[Message]) -> Iterator[Message]:
    """Gives a turn to a message's text, and one to each of its calls, with its result after it."""
    index = 0
    while index < len(chat):
        message, index = chat[index], index + 1
        if not (calls := message.pop("tool_calls", None)):
            yield message
            continue
        if str(message["content"]).strip():
            yield message
        later = (chat[at] for at in range(index, len(chat)))
        results = list(takewhile(lambda it: it["role"] in ("tool", "ipython"), later))
        index += len(results)
        for call, its_results in zip(calls, _by_call(calls, results), strict=True):
            yield message | {"content": "", "tool_calls": [call]}
            yield from its_results
            message = {key: it for key, it in message.items() if key not in REASONING_KEYS}


def _by_call(calls: Sequence[Message], results: Sequence[Message]) -> list[list[Message]]:
    """The results of each call. Those that name no one call are taken to be in order."""
    ids = [call.get("id") for call in calls]
    places = {id_: place for place, id_ in enumerate(ids) if isinstance(id_, str)}
    are_distinct = len(places) == len(calls)
    groups: list[list[Message]] = [[] for _ in calls]
    for order, result in enumerate(results):
        id_ = result.get("tool_call_id")
        is_named = are_distinct and isinstance(id_, str) and id_ in places
        groups[places[str(id_)] if is_named else min(order, len(calls) - 1)].append(result)
    return groups
