"""Requests for completions. Types are checked here, and ranges by the engine."""

# Pydantic copies a mutable default.
# ruff: noqa: RUF012

from collections.abc import Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, create_model, field_validator

from citric_rs.params import Params
from citric_rs.server.errors import Refusal
from citric_rs.server.strict import Items, Strict

MOST_CHOICES = 128
MOST_ALTERNATIVES = 20
MOST_STOPS = 64
MOST_BIASES = 1 << 20
"""In all the replies of a request, since each has a copy."""

OPENAI_LABELS = (
    *("user", "metadata", "store", "safety_identifier", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt"),
)

Texts = str | Items[str] | Items[int] | Items[Items[int]]
"""A string or token ids, or a list of either."""


def each_text(texts: Texts) -> list[Any]:
    is_several = isinstance(texts, list) and texts and not isinstance(texts[0], int)
    return list(texts) if is_several else [texts]


class StreamOptions(Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Literal[False] = False


class NamedSchema(Strict):
    name: str = ""
    description: str = ""
    strict: bool = True
    """A schema is always enforced."""
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def definition(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise Refusal(
                400,
                "response_format needs a json_schema just when that is its type",
                param="response_format",
            )
        if self.json_schema is not None:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


# The parameters that each API spells in its own way. `Body` and its subclasses translate them.
_TRANSLATED = (
    *("max_tokens", "logit_bias", "seed", "stop", "logprobs", "json_schema"),
    *("tools", "tool_choice", "parallel_tool_calls", "template_args"),
)
# Every other parameter is a field of every API, with the name and type that Python gives it.
_PASSED_ON: dict[str, Any] = {
    field.name: (field.type, field.default)
    for field in fields(Params)
    if field.name not in _TRANSLATED
}
_OPENAI_DEFAULTS = {"temperature": 1.0, "top_k": 0}

if TYPE_CHECKING:  # A class that is made at run time cannot be checked.
    _PassedOn = Strict
else:
    _PassedOn = create_model("_PassedOn", __base__=Strict, **_PASSED_ON)


class Common(_PassedOn):
    """What every route that generates takes."""

    model: str = ""
    seed: int | None = None
    stream: bool = False
    continue_final_message: bool = False


class ChatDialect(Common):
    """Another API's way to ask for a chat completion."""

    chat_template_kwargs: dict[str, Any] = {}

    def as_chat(self) -> "ChatBody":
        shared = self.model_fields_set & ChatDialect.model_fields.keys()
        return ChatBody.model_validate(
            {it: getattr(self, it) for it in shared} | self._translated()
        )

    def _translated(self) -> dict[str, Any]:
        """The fields of a `ChatBody` that this API spells otherwise."""
        raise NotImplementedError


class Body(Common):
    """What both routes for completions take."""

    labels = OPENAI_LABELS

    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logit_bias: dict[str, float] = {}
    stop: str | Items[str] = []
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    repeat_penalty: float | None = None
    """llama.cpp's name for `repetition_penalty`."""

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _check_biases(cls, biases: Any) -> Any:
        for token, bias in biases.items() if isinstance(biases, dict) else ():
            if not (token.isdecimal() and len(token) < 12):
                raise Refusal(400, "the keys of logit_bias must be token ids", param="logit_bias")
            if type(bias) not in (int, float) or not abs(bias) < 1e300:
                raise Refusal(400, f"logit_bias.{token} must be a number", param="logit_bias")
        return biases

    def prompts(self) -> list[Any]:
        raise NotImplementedError

    def reply_count(self) -> int:
        return self.n

    def params(self, defaults: Mapping[str, Any]) -> Params:
        """Those of the first choice. `defaults` fill the fields that the request leaves out."""
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        if len(stops) > MOST_STOPS:
            raise Refusal(400, f"stop has over {MOST_STOPS} strings; give fewer", param="stop")
        if len(self.logit_bias) * self.reply_count() > MOST_BIASES:
            raise Refusal(
                400,
                f"logit_bias times the number of replies is over {MOST_BIASES}; split the request",
                param="logit_bias",
            )
        limit = self.max_completion_tokens
        limit = self.max_tokens if limit is None else limit
        # -1 is how llama.cpp and vLLM say "no limit" and "no seed".
        return Params.parse(
            self._sampling(defaults)
            | {
                "max_tokens": None if limit == -1 else limit,
                "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
                "seed": None if self.seed in (None, -1) else self.seed % 2**64,
                "stop": [stop for stop in stops if stop],
                "json_schema": self.response_format.definition(),
            }
            | self._own_params()
        )

    def _sampling(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in self.model_fields_set & _PASSED_ON.keys()}
        if self.repeat_penalty is not None:
            penalty = given.setdefault("repetition_penalty", self.repeat_penalty)
            if penalty != self.repeat_penalty:
                raise Refusal(
                    400,
                    "repeat_penalty is another name for repetition_penalty; give only one",
                    param="repeat_penalty",
                )
        values = {**_OPENAI_DEFAULTS, **defaults, **given}
        if values["top_k"] == -1:
            values["top_k"] = 0
        if values.get("top_p") == 0:  # The smallest nucleus is the best token alone.
            values |= {"top_p": 1.0, "top_k": min(values["top_k"], 1) or 1}
        return values

    def _own_params(self) -> dict[str, Any]:
        raise NotImplementedError


class ChatBody(Body):
    messages: Items[dict[str, Any]] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_ALTERNATIVES)
    tools: Items[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    functions: Items[dict[str, Any]] | None = None
    function_call: Literal["auto", "none"] | dict[str, Any] | None = None
    """With `functions`, the older form of `tools` and `tool_choice`."""
    reasoning_effort: str | None = None
    verbosity: Literal["low", "medium", "high"] | None = None
    modalities: Items[Literal["text"]] = ["text"]
    add_generation_prompt: Literal[False] | None = None
    """vLLM's clients send this with `continue_final_message`, which implies it."""
    chat_template_kwargs: dict[str, Any] = {}

    def prompts(self) -> list[Any]:
        messages, call_id = [], None
        for index, message in enumerate(self.messages):
            match message:
                case {"role": "developer"}:
                    message = message | {"role": "system"}
                case {"role": "function"}:
                    message = message | {"role": "tool", "tool_call_id": call_id}
                case {"function_call": dict(call), **rest} if not rest.get("tool_calls"):
                    call_id = f"call_{index}"
                    message = {**rest, "tool_calls": [{"id": call_id, "function": call}]}
            messages.append(message)
        return [messages]

    def _own_params(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        if self.add_generation_prompt is False and not self.continue_final_message:
            raise Refusal(
                400,
                "add_generation_prompt goes only with continue_final_message; leave it out",
                param="add_generation_prompt",
            )
        variables: dict[str, Any] = {"verbosity": self.verbosity} if self.verbosity else {}
        if (effort := self.reasoning_effort) is not None:
            variables |= {"enable_thinking": effort != "none", "reasoning_effort": effort}
        return self._tool_params() | {
            "logprobs": self.top_logprobs if self.logprobs else None,
            "template_args": variables | self.chat_template_kwargs,
        }

    def _tool_params(self) -> dict[str, Any]:
        if self.functions is None and self.function_call is None:
            return {
                "tools": self.tools,
                "tool_choice": self.tool_choice,
                "parallel_tool_calls": self.parallel_tool_calls,
            }
        if self.tools is not None or self.tool_choice is not None:
            raise Refusal(
                400,
                "functions and function_call go with neither tools nor tool_choice",
                param="functions",
            )
        choice = self.function_call
        return {
            "tools": self.functions,
            "tool_choice": {"function": choice} if isinstance(choice, dict) else choice,
            "parallel_tool_calls": False,
        }


class TextBody(Body):
    prompt: Texts
    max_tokens: int | None = 16
    logprobs: int | None = Field(None, ge=0, le=MOST_ALTERNATIVES)
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    def prompts(self) -> list[Any]:
        return each_text(self.prompt)

    def reply_count(self) -> int:
        return len(self.prompts()) * self.n

    def _own_params(self) -> dict[str, Any]:
        return {"logprobs": self.logprobs}
