"""Writes tools, calls and results into the text of a chat, for a template that knows no tools."""

import json
from collections.abc import Sequence
from typing import Any

from citric_rs.chat.messages import Message
from citric_rs.errors import RequestError
from citric_rs.support.converters import Schema

_INSTRUCTIONS = """You can use these tools:
{tools}

To use a tool, reply with only this JSON: {{"name": "<tool name>", "arguments": {{...}}}}
If you need no tool, or have its result, answer in plain words."""


def describe(chat: list[Message], tools: Sequence[Schema], *, has_system_role: bool) -> None:
    """Puts the tools at the start of the chat, where all its turns share them as a prefix."""
    text = _INSTRUCTIONS.format(tools="\n".join(_json(tool["function"]) for tool in tools))
    first = chat[0]
    if first["role"] == "system":
        first["content"] += f"\n\n{text}"
    elif has_system_role:
        chat.insert(0, {"role": "system", "content": text})
    elif first["role"] == "user":
        first["content"] = f"{text}\n\n{first['content']}"
    else:
        chat.insert(0, {"role": "user", "content": text})


def with_calls_as_text(chat: Sequence[Message]) -> list[Message]:
    """Results become the user's turn, and share it, since templates may insist on alternation."""
    turns: list[tuple[Message, list[str]]] = []
    follows_result = False
    for message in chat:
        is_result, texts = message["role"] == "tool", [message["content"]]
        texts += (_json(call["function"]) for call in message.pop("tool_calls", ()))
        if is_result:
            message, texts = {"role": "user"}, [f"Tool result: {message['content']}"]
        if follows_result and message["role"] == "user":
            turns[-1][1].extend(texts)
        else:
            turns.append((message, texts))
        follows_result = is_result
    return [message | {"content": "\n".join(filter(None, texts))} for message, texts in turns]


def _json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise RequestError(f"tools and their calls can hold only JSON values: {error}") from None
