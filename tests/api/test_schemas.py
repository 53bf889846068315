"""What a schema means for a reply: which keys may come, and which keywords are only notes."""

import json
import uuid
from pathlib import Path
from typing import Literal

import jsonschema
import pydantic
import pytest

FLAG = {"type": "boolean"}
HAS_A = {"type": "object", "properties": {"a": FLAG}, "required": ["a"]}
HAS_B = {"type": "object", "properties": {"b": FLAG}, "required": ["b"]}


@pytest.fixture
def replies(saying):
    """The complete replies of a model that says anything, but likes commas and quotes best."""
    llm = saying(["x"])
    bias = {llm.tokenize(mark, False)[-1]: it for mark, it in {",": 5, '"': 5, "}": 4}.items()}

    def generate(schema):
        options = {"temperature": 1, "top_k": 0, "logit_bias": bias | {llm.tokenize("x")[-1]: -99}}
        found = [
            llm.generate("a", json_schema=schema, seed=seed, max_tokens=400, **options)
            for seed in range(20)
        ]
        texts = [it.text for it in found if it.finish_reason == "stop"]
        assert texts
        return texts

    return generate


def test_a_plain_pydantic_class_gets_only_its_own_keys(replies):
    class Cat(pydantic.BaseModel):
        kind: Literal["cat"]
        purrs: bool

    class Dog(pydantic.BaseModel):
        kind: Literal["dog"]

    class Home(pydantic.BaseModel):
        pet: Cat | Dog = pydantic.Field(discriminator="kind")
        strays: list[Cat] = pydantic.Field(max_length=2)

    for text in replies(Home):
        assert Home.model_validate_json(text).model_dump() == json.loads(text)


@pytest.mark.parametrize(
    ("schema", "keys"),
    [
        (HAS_A, "a"),
        ({"allOf": [HAS_A, HAS_B]}, "ab"),
        ({"$defs": {"base": HAS_A}, "$ref": "#/$defs/base", **HAS_B}, "ab"),
        ({"definitions": {"base": HAS_A}, "allOf": [{"$ref": "#/definitions/base"}]}, "a"),
        ({"$defs": {"x": {"$anchor": "base", **HAS_A}}, "$ref": "#base"}, "a"),
        (HAS_A | {"required": ["a", "b"], "properties": {"a": FLAG}}, "ab"),
    ],
)
def test_an_object_has_the_keys_that_its_parts_declare(schema, keys, replies):
    for value in map(json.loads, replies(schema)):
        jsonschema.validate(value, schema)
        assert value.keys() == set(keys)


@pytest.mark.parametrize(
    "schema",
    [
        HAS_A | {"additionalProperties": True},
        HAS_A | {"additionalProperties": FLAG},
        HAS_A | {"patternProperties": {"^b$": FLAG}},
        {"type": "object"},
        {"type": "object", "additionalProperties": FLAG, "propertyNames": {"type": "string"}},
    ],
)
def test_other_keys_come_where_the_schema_allows_them_or_declares_none(schema, replies):
    assert any(json.loads(text).keys() - {"a"} for text in replies(schema))


def test_a_key_that_is_named_like_a_keyword_is_kept(replies):
    names = ["title", "format", "$ref", "id", "default"]
    schema = {"type": "object", "properties": dict.fromkeys(names, FLAG), "required": names}
    assert all(list(json.loads(text)) == names for text in replies(schema))


def test_an_unknown_format_is_only_a_note(replies):
    class Upload(pydantic.BaseModel):
        path: Path
        id: pydantic.UUID4
        data: bytes
        sizes: dict[Path, bool] = pydantic.Field(max_length=1)

    for text in replies(Upload):
        assert Upload.model_validate_json(text).id.variant == uuid.RFC_4122
