"""The parameters of a request. Names and types are checked here, ranges by the engine.

The command's flags, the server's fields and the columns of a batch all follow from `Params`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Protocol, Self, TypedDict

from citric_rs import _core
from citric_rs.errors import RequestError
from citric_rs.support import converters
from citric_rs.support.converters import Converter, Schema, shown

# The engine's defaults. It holds floats in 32 bits, in which 0.7 is 0.699999988.
_ENGINE: dict[str, Any] = {
    name: float(f"{value:.7g}") if isinstance(value, float) else value
    for name, value in _core.default_params().items()
}


@dataclass(frozen=True)
class Declaration:
    convert: Converter
    help: str
    """For the parameter's flag, which is its name with dashes."""
    aliases: Sequence[str]
    """Other spellings of that flag."""


def _declare(convert: Converter, default: Any, help: str = "", aliases: Sequence[str] = ()) -> Any:
    return field(default=default, metadata={"declaration": Declaration(convert, help, aliases)})


@dataclass(frozen=True)
class Params:
    """Checked parameters. One whose name the engine knows is passed on to it."""

    max_tokens: int | None = _declare(
        converters.optional_integer, _ENGINE["max_tokens"], "-1 is as many as fit.", ["-n"]
    )
    temperature: float = _declare(
        converters.number, _ENGINE["temperature"], "0 is greedy.", ["--temp", "-t"]
    )
    top_k: int = _declare(converters.integer, _ENGINE["top_k"], "0 is off.")
    top_p: float = _declare(converters.number, _ENGINE["top_p"])
    min_p: float = _declare(converters.number, _ENGINE["min_p"])
    repetition_penalty: float = _declare(
        converters.number, _ENGINE["repetition_penalty"], aliases=["--rep"]
    )
    presence_penalty: float = _declare(converters.number, _ENGINE["presence_penalty"])
    frequency_penalty: float = _declare(converters.number, _ENGINE["frequency_penalty"])
    logit_bias: Mapping[int, float] | None = _declare(
        converters.biases, None, 'Such as {"198": -5}.'
    )
    seed: int | None = _declare(converters.integer, None)
    stop: Sequence[str] = _declare(
        converters.stop_strings, (), "End before this text. May be repeated."
    )
    ignore_eos: bool = _declare(converters.boolean, False, "Carry on past end tokens.")
    logprobs: int | None = _declare(
        converters.integer, None, "Report each token and this many alternatives."
    )
    speculate: int | Literal["auto"] = _declare(
        converters.draft_length, "auto", "0 is off.", ["--spec"]
    )
    json_schema: Schema | None = _declare(converters.json_schema, None, "The reply must fit it.")
    regex: str | None = _declare(converters.string, None, "The reply must match it.")
    tools: Sequence[Schema] | None = _declare(converters.tool_list, None, "A list, as for OpenAI.")
    tool_choice: str | None = _declare(
        converters.tool_choice, None, "auto, none, required, or a tool's name."
    )
    parallel_tool_calls: bool = _declare(
        converters.boolean, True, "Whether a reply may make several."
    )
    template_args: Mapping[str, Any] | None = _declare(
        converters.variables, None, "Template variables."
    )
    continue_final_message: bool = _declare(
        converters.boolean, False, "Carry on the last message, an assistant's."
    )

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """Checks a caller's keyword arguments."""
        values = {}
        for name, value in converters.with_allowed_tools(given).items():
            if name not in DECLARED:
                known = ", ".join(DECLARED)
                raise RequestError(f"unknown parameter {shown(name)}; the parameters are {known}")
            if value is not None or getattr(cls, name) not in (None, ()):
                values[name] = DECLARED[name].convert(name, value)
        params = cls(**values)
        if params.regex is not None and (params.json_schema is not None or params.tools):
            raise RequestError("regex goes with neither json_schema nor tools; give only one")
        if params.tool_choice not in (None, "auto", "none") and not params.callable_tools:
            raise RequestError(
                f"tool_choice is {shown(params.tool_choice)}, but tools has no such tool"
            )
        if params.continue_final_message and params.enforces_calls:
            raise RequestError(
                "continue_final_message goes with tools only if tool_choice is auto and there is "
                "no json_schema, since an enforced call starts a reply of its own"
            )
        return params

    @property
    def enforces_calls(self) -> bool:
        """Whether a grammar of calls binds the reply."""
        is_free = self.tool_choice in (None, "auto") and self.json_schema is None
        return bool(self.callable_tools) and not is_free

    @property
    def is_constrained(self) -> bool:
        return self.enforces_calls or self.json_schema is not None or self.regex is not None

    @property
    def callable_tools(self) -> Sequence[Schema]:
        """Those that `tool_choice` leaves."""
        if self.tool_choice in (None, "auto", "required"):
            return self.tools or ()
        named = [it for it in self.tools or () if it["function"]["name"] == self.tool_choice]
        return () if self.tool_choice == "none" else named

    def for_engine(self, tokens_that_fit: int) -> dict[str, Any]:
        """The keywords for `Engine.submit`."""
        return {name: getattr(self, name) for name in DECLARED if name in _ENGINE} | {
            "max_tokens": tokens_that_fit if self.max_tokens is None else self.max_tokens,
            "speculate": None if self.speculate == "auto" else self.speculate,
        }


DECLARED: dict[str, Declaration] = {it.name: it.metadata["declaration"] for it in fields(Params)}


class PydanticModel(Protocol):
    def model_json_schema(self) -> Schema: ...


class Keywords(TypedDict, total=False):
    """What a caller may pass for each field of `Params`, for editors and type checkers."""

    max_tokens: int | None
    """None allows as many as fit."""
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool
    logprobs: int | None
    speculate: int | Literal["auto"]
    json_schema: Schema | PydanticModel | None
    regex: str | None
    tools: Sequence[Schema] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool
    template_args: Mapping[str, Any] | None
    continue_final_message: bool
