"""The parameters of a request. Names and types are checked here, ranges by the engine."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, Self

from citric_rs.errors import RequestError

# Known from other engines' interfaces. `None` is accepted, since it asks for nothing.
_UNSUPPORTED = ("json_schema", "regex", "tools")


@dataclass(frozen=True)
class Params:
    max_tokens: int = 128
    temperature: float = 0.7
    top_k: int = 40
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    speculate: int | Literal["auto"] = "auto"
    template_args: Mapping[str, Any] | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """Checks a caller's keyword arguments."""
        values = {}
        for name, value in given.items():
            if name in _CONVERTERS:
                optional = value is None and getattr(cls, name) in (None, ())
                if not optional:
                    values[name] = _CONVERTERS[name](name, value)
            elif name not in _UNSUPPORTED:
                known = ", ".join(field.name for field in fields(cls))
                raise RequestError(f"unknown parameter {name!r}; the parameters are {known}")
            elif value is not None:
                raise RequestError(f"{name} is not supported by this version; leave it out")
        return cls(**values)


def integer(name: str, value: Any) -> int:
    """Accepts Python's and NumPy's integers, but no bool and no float."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise RequestError(f"{name} must be an integer, not {value!r}")
    return operator.index(value)


def _number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise RequestError(f"{name} must be a number, not {value!r}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise RequestError(f"{name} must be True or False, not {value!r}")
    return value


def _biases(name: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise RequestError(f"{name} must map token ids to numbers, not be {value!r}")
    return {
        integer(f"a key of {name}", token): _number(f"{name}[{token}]", bias)
        for token, bias in value.items()
    }


def _strings(name: str, value: Any) -> tuple[str, ...]:
    several = isinstance(value, Iterable) and not isinstance(value, str)
    strings = tuple(value) if several else (value,)
    if not all(isinstance(string, str) and string for string in strings):
        raise RequestError(f"{name} must be a non-empty string or a list of them, not {value!r}")
    return strings


def _draft_length(name: str, value: Any) -> int | str:
    return "auto" if value == "auto" else integer(f'{name}, unless it is "auto",', value)


def _variables(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise RequestError(f"{name} must map names to values, not be {value!r}")
    return dict(value)


_CONVERTERS: dict[str, Any] = {
    "max_tokens": integer,
    "temperature": _number,
    "top_k": integer,
    "top_p": _number,
    "min_p": _number,
    "repetition_penalty": _number,
    "presence_penalty": _number,
    "frequency_penalty": _number,
    "logit_bias": _biases,
    "seed": integer,
    "stop": _strings,
    "ignore_eos": flag,
    "logprobs": integer,
    "speculate": _draft_length,
    "template_args": _variables,
}
