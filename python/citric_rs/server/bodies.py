"""The bodies of requests. Types are checked here, and ranges by the engine."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from citric_rs.params import Params
from citric_rs.server.errors import Refusal

MOST_CHOICES = 128
MOST_ALTERNATIVES = 20
MOST_STOPS = 64

# These label a request or hint at how to hasten it, and ask nothing of the reply.
_LABELS = (
    *("user", "metadata", "store", "safety_identifier", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_what_says_nothing(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {
            key: value for key, value in body.items() if value is not None and key not in _LABELS
        }


class StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class NamedSchema(_Strict):
    name: str = ""
    description: str = ""
    strict: bool = True
    """A schema is always enforced."""
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Strict):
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


class Body(_Strict):
    """What both endpoints take. The fields from `top_k` on are not OpenAI's."""

    model: str = ""
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[str, float] = {}
    seed: int | None = None
    stop: str | list[str] = []
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    ignore_eos: bool = False
    speculate: int | Literal["auto"] = "auto"
    regex: str | None = None

    def params(self, choice: int) -> Params:
        if not all(token.isdecimal() and len(token) < 12 for token in self.logit_bias):
            raise Refusal(400, "the keys of logit_bias must be token ids", param="logit_bias")
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        if len(stops) > MOST_STOPS:
            raise Refusal(400, f"stop has over {MOST_STOPS} strings; give fewer", param="stop")
        same = Body.model_fields.keys() & Params.__dataclass_fields__.keys()
        limit = self.max_completion_tokens
        return Params.parse(
            {name: getattr(self, name) for name in same}
            | {
                "max_tokens": self.max_tokens if limit is None else limit,
                "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
                "seed": None if self.seed is None else (self.seed + choice) % 2**64,
                "stop": [stop for stop in stops if stop],
                "json_schema": self.response_format.definition(),
            }
            | self._own_params()
        )

    def _own_params(self) -> dict[str, Any]:
        raise NotImplementedError


class ChatBody(Body):
    messages: list[dict[str, Any]] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_ALTERNATIVES)
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    modalities: list[Literal["text"]] = ["text"]
    chat_template_kwargs: dict[str, Any] = {}

    def chat(self) -> list[dict[str, Any]]:
        return [
            it | {"role": "system"} if it.get("role") == "developer" else it for it in self.messages
        ]

    def _own_params(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        effort = self.reasoning_effort
        thinking = (
            {}
            if effort is None
            else {"enable_thinking": effort != "none", "reasoning_effort": effort}
        )
        return {
            "logprobs": self.top_logprobs if self.logprobs else None,
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "template_args": thinking | self.chat_template_kwargs,
        }


class TextBody(Body):
    prompt: str | list[str] | list[int] | list[list[int]]
    max_tokens: int | None = 16
    logprobs: int | None = Field(None, ge=0, le=MOST_ALTERNATIVES)
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    def prompts(self) -> list[Any]:
        is_several = (
            isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        )
        return list(self.prompt) if is_several else [self.prompt]

    def _own_params(self) -> dict[str, Any]:
        return {"logprobs": self.logprobs}
