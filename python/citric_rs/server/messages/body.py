"""A request to Anthropic's Messages API, and the chat completion that it stands for."""

# Pydantic copies a mutable default.
# ruff: noqa: RUF012

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import Field

from citric_rs.chat.messages import MOST_MESSAGES
from citric_rs.server.bodies import MOST_STOPS, ChatDialect
from citric_rs.server.encoding import Json
from citric_rs.server.errors import Refusal
from citric_rs.server.strict import BY_TYPE, Items, Strict, string_as


class _Block(Strict):
    labels = ("cache_control", "citations", "signature", "caller", "parsed_output")


class _Text(_Block):
    type: Literal["text"]
    text: str


_AS_TEXT = string_as("text", type="text")


class _Thought(_Block):
    type: Literal["thinking"]
    thinking: str


class _Call(_Block):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class _Result(_Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Items[_Text], _AS_TEXT] = []
    is_error: bool = False


class _Message(Strict):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[Annotated[_Text | _Thought | _Call | _Result, BY_TYPE]], _AS_TEXT]


class _Tool(Strict):
    labels = ("cache_control", "strict", "eager_input_streaming")
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: dict[str, Any]


class _Choice(Strict):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool = False


class _NamedChoice(Strict):
    type: Literal["tool"]
    name: str
    disable_parallel_tool_use: bool = False


class _Thinking(Strict):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class _Format(Strict):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class _OutputConfig(Strict):
    effort: str | None = None
    format: _Format | None = None


class MessagesBody(ChatDialect):
    labels = ("metadata", "service_tier", "cache_control")

    messages: Items[_Message] = Field(min_length=1, max_length=MOST_MESSAGES)
    system: Annotated[Items[_Text], _AS_TEXT] = []
    max_tokens: int | None = Field(None, ge=0)
    stop_sequences: Items[str] = Field([], max_length=MOST_STOPS)
    tools: Items[_Tool] = []
    tool_choice: Annotated[_Choice | _NamedChoice, BY_TYPE] = _Choice(type="auto")
    thinking: _Thinking = _Thinking(type="disabled")
    output_config: _OutputConfig = _OutputConfig()

    def _translated(self) -> Json:
        choice, wanted = self.tool_choice, self.output_config.format
        schema = wanted and {"type": "json_schema", "json_schema": {"schema": wanted.definition}}
        is_begun = self.messages[-1].role == "assistant"
        return {
            "messages": list(self._messages()),
            "continue_final_message": is_begun or self.continue_final_message,
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "response_format": schema,
            "tools": [
                {"name": it.name, "description": it.description, "parameters": it.input_schema}
                for it in self.tools
            ],
            "tool_choice": (
                {"function": {"name": choice.name}}
                if isinstance(choice, _NamedChoice)
                else {"any": "required"}.get(choice.type, choice.type)
            ),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "chat_template_kwargs": self._variables() | self.chat_template_kwargs,
        }

    def _variables(self) -> Json:
        variables = {
            "enable_thinking": self.thinking.type != "disabled",
            "thinking_budget": self.thinking.budget_tokens,
            "reasoning_effort": self.output_config.effort,
        }
        return {name: value for name, value in variables.items() if value is not None}

    def _messages(self) -> Iterator[Json]:
        if any(it.text for it in self.system):
            yield {"role": "system", "content": _joined(self.system)}
        # Messages of one role in a row are one turn.
        for role, run in groupby(self.messages, lambda it: it.role):
            yield from _turn(role, [block for message in run for block in message.content])


def _turn(role: str, blocks: Sequence[_Text | _Thought | _Call | _Result]) -> Iterator[Json]:
    """A message for each result of a tool, then one for all the rest."""
    texts, thoughts, calls = [], [], []
    for block in blocks:
        match block, role:
            case _Text() as text, _:
                texts.append(text)
            case _Thought() as thought, "assistant":
                thoughts.append(thought.thinking)
            case _Call() as call, "assistant":
                calls.append({"id": call.id, "name": call.name, "arguments": call.input})
            case _Result() as result, "user":
                content = "Error: " * result.is_error + _joined(result.content)
                yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
            case _:
                cause = f"a {block.type} block cannot be in a message whose role is {role}"
                raise Refusal(400, cause, param="messages")
    if texts or thoughts or calls or not blocks:
        reasoning = "\n\n".join(thoughts) or None
        yield {"role": role, "content": _joined(texts), "reasoning": reasoning, "tool_calls": calls}


def _joined(texts: Sequence[_Text]) -> str:
    return "\n".join(it.text for it in texts if it.text)
