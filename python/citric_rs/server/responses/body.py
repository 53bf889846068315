"""A request to OpenAI's Responses API, and the chat completion that it stands for."""

# Pydantic copies a mutable default.
# ruff: noqa: RUF012

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from citric_rs.chat.messages import MOST_MESSAGES
from citric_rs.server.bodies import OPENAI_LABELS, ChatDialect, NamedSchema
from citric_rs.server.encoding import Json
from citric_rs.server.errors import Refusal
from citric_rs.server.strict import BY_TYPE, Items, Strict, string_as

_STATEFUL = ("previous_response_id", "conversation", "background", "prompt")


class _Text(Strict):
    labels = ("annotations", "logprobs", "parsed")
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


_Texts = Annotated[Items[_Text], string_as("text", type="input_text")]


class _Item(Strict):
    labels = ("id", "status", "phase", "parsed_arguments")


class _Message(_Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Texts


class _Thought(_Item):
    type: Literal["reasoning"]
    content: _Texts = []
    summary: _Texts = []
    encrypted_content: Literal[""] = ""


class _Call(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class _Result(_Item):
    type: Literal["function_call_output"]
    call_id: str
    output: _Texts


def _typed(item: Any) -> Any:
    """A message may leave its type out."""
    return item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item


_Input = Annotated[_Message | _Thought | _Call | _Result, BY_TYPE, BeforeValidator(_typed)]


class _Tool(Strict):
    labels = ("strict",)
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Format(Strict):
    type: Literal["text", "json_object"]


class _SchemaFormat(NamedSchema):
    type: Literal["json_schema"]


class _TextOptions(Strict):
    format: Annotated[_Format | _SchemaFormat, BY_TYPE] = _Format(type="text")
    verbosity: Literal["low", "medium", "high"] | None = None


class _Reasoning(Strict):
    effort: str | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None


class _StreamOptions(Strict):
    include_obfuscation: Literal[False] = False


class ResponsesBody(ChatDialect):
    labels = [it for it in OPENAI_LABELS if it != "metadata"]

    input: Annotated[Items[_Input], string_as("content", role="user")] = Field(
        min_length=1, max_length=MOST_MESSAGES
    )
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    text: _TextOptions = _TextOptions()
    reasoning: _Reasoning = _Reasoning()
    tools: Items[_Tool] = []
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    metadata: dict[str, Any] = {}
    include: Items[Literal["reasoning.encrypted_content"]] = []
    """Thinking comes in the clear, and can be sent back as it is."""
    truncation: Literal["disabled"] = "disabled"
    top_logprobs: Literal[0] = 0
    background: Literal[False] = False
    stream_options: _StreamOptions = _StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _refuse_state(cls, body: Any) -> Any:
        for name in _STATEFUL if isinstance(body, dict) else ():
            if body.get(name):
                raise Refusal(
                    400,
                    f"{name} is not supported, since this server stores nothing; leave it out, "
                    "and send the whole conversation as input",
                    param=name,
                )
        return body

    def settings(self) -> Json:
        """What a response repeats of its request."""
        names = {"instructions", "max_output_tokens", "text", "reasoning", "metadata", "truncation"}
        names |= {"tools", "tool_choice", "parallel_tool_calls"}
        return self.model_dump(include=names, by_alias=True)

    def _translated(self) -> Json:
        choice = self.tool_choice
        if isinstance(choice, dict) and choice.get("type") == "function":
            choice = {"function": choice}
        wanted = self.text.format
        schema = {"schema": wanted.definition} if isinstance(wanted, _SchemaFormat) else None
        return {
            "messages": self._messages(),
            "max_tokens": self.max_output_tokens,
            "response_format": {"type": wanted.type, "json_schema": schema},
            "verbosity": self.text.verbosity,
            "reasoning_effort": self.reasoning.effort,
            "tools": [tool.model_dump(exclude={"type"}) for tool in self.tools],
            "tool_choice": choice,
            "parallel_tool_calls": self.parallel_tool_calls,
        }

    def _messages(self) -> list[Json]:
        chat: list[Json] = []

        def add(role: str, texts: Sequence[_Text] = (), **fields: Any) -> Json:
            """The assistant's items in a row are one turn. So are the system's."""
            if not (chat and chat[-1]["role"] == role in ("assistant", "system")):
                chat.append({"role": role, "content": [], **fields})
            chat[-1]["content"] += [{"type": "text", "text": it.text} for it in texts]
            return chat[-1]

        if self.instructions:
            add("system", [_Text(type="input_text", text=self.instructions)])
        for item in self.input:
            match item:
                case _Message():
                    add("system" if item.role == "developer" else item.role, item.content)
                case _Thought():
                    thoughts = (it.text for it in item.content or item.summary)
                    add("assistant").setdefault("reasoning", []).extend(thoughts)
                case _Call():
                    call = {"id": item.call_id, "name": item.name, "arguments": item.arguments}
                    add("assistant").setdefault("tool_calls", []).append(call)
                case _Result():
                    add("tool", item.output, tool_call_id=item.call_id)
        for turn in chat:
            if "reasoning" in turn:
                turn["reasoning"] = "\n\n".join(turn["reasoning"])
        return chat
