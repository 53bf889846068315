"""Writes tools, calls and results into the text of a chat, for a template that knows no tools."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from citric_rs.chat.calls.parameters import is_words
from citric_rs.chat.messages import Message
from citric_rs.errors import RequestError
from citric_rs.support.converters import Schema

# SmolLM2-360M copies tools that are shown as JSON into its answers, and given example turns it
# calls a tool for any question. Signatures leave its chat alone, and take fewer tokens.
_INSTRUCTIONS = """You are a helpful assistant with these tools:
{tools}

To call a tool, reply with only JSON: {{"name": "tool_name", "arguments": {{"parameter": "value"}}}}
If no tool fits, answer in plain words."""
# Without this, or with any mention of tools, SmolLM2-360M answers a result with another call.
_AFTER_RESULTS = "Tell me the answer in a sentence."

_SIGNATURE_KEYS = {"type", "title", "description", "properties", "required", "$schema"}


def describe(chat: list[Message], tools: Sequence[Schema], *, has_system_role: bool) -> None:
    """Puts the tools at the start of the chat, where all its turns share them as a prefix."""
    text = _INSTRUCTIONS.format(tools="\n".join(_signature(tool["function"]) for tool in tools))
    first = chat[0]
    if first["role"] == "system":
        first["content"] += f"\n\n{text}"
    elif has_system_role:
        chat.insert(0, {"role": "system", "content": text})
    elif first["role"] == "user":
        first["content"] = f"{text}\n\n{first['content']}"
    else:
        chat.insert(0, {"role": "user", "content": text})


def with_calls_as_text(chat: Sequence[Message]) -> Iterator[Message]:
    """Results become one turn of the user's, since templates may insist that turns alternate."""
    names: dict[str, str] = {}
    results: list[str] = []
    for message in chat:
        if message["role"] == "tool":
            name = names.get(str(message.get("tool_call_id")), "the tool")
            results.append(f"Result of {name}: {message['content']}")
            continue
        texts = [message["content"]]
        if results and message["role"] == "user":
            texts = results + texts
        elif results:
            yield _turn_of(results)
        results = []
        for call in message.pop("tool_calls", ()):
            names[str(call.get("id"))] = call["function"]["name"]
            texts.append(_json(call["function"]))
        yield message | {"content": "\n".join(filter(None, texts))}
    if results:
        yield _turn_of(results)


def _turn_of(results: Sequence[str]) -> Message:
    return {"role": "user", "content": "\n".join([*results, _AFTER_RESULTS])}


def _signature(function: Schema) -> str:
    """`- f(city: string, days?: integer): What it does.`, then notes on the parameters."""
    schema = function.get("parameters") or {}
    properties, required = schema.get("properties", {}), schema.get("required", [])
    others = {key: it for key, it in schema.items() if key not in _SIGNATURE_KEYS and it}
    if not (isinstance(properties, Mapping) and is_words(required)):
        properties, required, others = {}, [], dict(schema)
    needed = set(required)
    listed = (f"{key}{'' if key in needed else '?'}: {_type(it)}" for key, it in properties.items())
    head = f"- {function['name']}({', '.join(listed)})"
    about = function.get("description") or schema.get("description")
    lines = [f"{head}: {about}" if about else head]
    for key, it in properties.items():
        if isinstance(it, Mapping) and it.get("description"):
            lines.append(f"  {key}: {it['description']}")
    if others:
        lines.append(f"  The arguments' schema also has: {_json(others)}")
    return "\n".join(lines)


def _type(schema: Any) -> str:
    if isinstance(schema, Mapping):
        schema = {key: it for key, it in schema.items() if key not in ("title", "description")}
        if schema.keys() == {"type"} and isinstance(schema["type"], str):
            return schema["type"]
    return _json(schema)


def _json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise RequestError(f"tools and their calls can hold only JSON values: {error}") from None
