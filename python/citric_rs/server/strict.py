"""Reads JSON into models that refuse whatever they do not know."""

import re
from collections.abc import Collection
from functools import cache
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import from_json

from citric_rs.server.errors import Refusal

MOST_CONTAINERS = 250_000
"""Arrays and objects in a body. The parser holds the GIL while it makes them."""

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')

_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(fail_fast=True)]
"""Pydantic would otherwise make an error for each wrong item, of which there may be millions."""

BY_TYPE = Field(discriminator="type")


def string_as(key: str, **fields: str) -> BeforeValidator:
    """Lets a string stand for a list of one object, which has it under `key`."""
    return BeforeValidator(lambda it: [{**fields, key: it}] if isinstance(it, str) else it)


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    labels: ClassVar[Collection[str]] = ()
    """Keys that name a thing or hint at how to hasten it, and ask nothing of the reply."""

    @classmethod
    def parse(cls, raw: bytes | bytearray) -> Self:
        # Brackets within strings do not count, but are rarely worth taking out.
        if _brackets(raw) > MOST_CONTAINERS and _brackets(_STRING.sub(b"", raw)) > MOST_CONTAINERS:
            raise Refusal(400, f"the body has over {MOST_CONTAINERS} arrays and objects; split it")
        try:
            body = from_json(raw)
        except ValueError as error:
            cause = str(error).replace("recursion limit exceeded", "it is nested over 200 deep")
            raise Refusal(400, f"the body cannot be read as JSON: {cause}") from None
        return cls.model_validate(body)

    @model_validator(mode="before")
    @classmethod
    def _drop_what_says_nothing(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        labels, known = cls.labels, _keys_of(cls)
        said = {key: it for key, it in body.items() if it is not None and key not in labels}
        # One unknown field makes the error, and the others would only slow it down.
        unknown = next((key for key in said if key not in known), None)
        return {key: value for key, value in said.items() if key in known or key == unknown}


@cache
def _keys_of(model: type[Strict]) -> set[str]:
    return {field.alias or name for name, field in model.model_fields.items()}


def _brackets(json: bytes | bytearray) -> int:
    return json.count(b"[") + json.count(b"{")
