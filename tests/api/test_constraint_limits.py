"""Constraints that are large, deep or ambiguous."""

from functools import reduce

import pytest

import citric_rs
from citric_rs import RequestError

ASK = [{"role": "user", "content": "a"}]


def chain(length, link):
    """Definitions that are each `link` of a reference to the next."""
    definitions = {str(at): link({"$ref": f"#/$defs/{at + 1}"}) for at in range(length)}
    return {"$defs": definitions | {str(length): {"type": "null"}}, "$ref": "#/$defs/0"}


def all_of(count, around):
    """Joins subschemas that each have another pattern within them."""
    return {"allOf": [around({"type": "string", "pattern": f"a{at}"}) for at in range(count)]}


def record(count, value):
    return {"type": "object", "properties": {f"key{at}": value for at in range(count)}}


@pytest.mark.parametrize(
    ("params", "named"),
    [
        ({"json_schema": chain(2000, lambda it: it)}, "too deep"),
        ({"json_schema": chain(600, lambda it: {"items": it})}, "too deep"),
        ({"json_schema": chain(600, lambda it: {"anyOf": [it, {"$ref": "#"}]})}, "too deep"),
        ({"json_schema": chain(40, lambda it: {"allOf": [it, it]})}, "too large"),
        ({"json_schema": reduce(lambda it, _: {"items": it}, range(200), {})}, "nested"),
        ({"json_schema": reduce(lambda it, _: {"items": it}, range(5000), {})}, "nested"),
        ({"json_schema": record(20_000, {})}, "too large"),
        ({"json_schema": {"const": "a" * 3_000_000}}, "too large"),
        ({"json_schema": {"type": "string", "pattern": "a?" * 30_000}}, "optional parts"),
        ({"json_schema": {"items": {"const": 1}, "minItems": 10**9}}, "can require"),
        ({"json_schema": {"required": [str(it) for it in range(30_000)]}}, "too large"),
        ({"json_schema": all_of(30, lambda it: it)}, "combinations"),
        ({"json_schema": all_of(30, lambda it: record(1, it))}, "combinations"),
        ({"json_schema": all_of(30, lambda it: {"items": {"anyOf": [it]}})}, "combinations"),
        ({"json_schema": {"allOf": [{"pattern": "[ab]{0,3}" * 20}] * 8}}, "combinations"),
        ({"json_schema": {"type": "integer", "multipleOf": 2**30}}, "multipleOf"),
        ({"json_schema": {"allOf": [{"multipleOf": it} for it in range(2, 20)]}}, "combinations"),
        ({"regex": "(a|b*)" * 300}, "optional parts"),
        ({"regex": "a" * 600_000}, "too large"),
        ({"regex": "(abcd){100000}"}, "can require"),
        ({"regex": "((a{1000}){1000}){1000}"}, "can require"),
    ],
)
def test_a_constraint_past_a_limit_is_refused(params, named, saying):
    with pytest.raises(RequestError, match=named):
        saying(["x"]).generate("a", max_tokens=4, **params)


@pytest.mark.parametrize(
    "params",
    [
        {"json_schema": record(400, {"type": "string", "description": "A field. " * 20})},
        {
            "json_schema": record(3000, {"type": "string"})
            | {"required": [*record(3000, {})["properties"]]}
        },
        {"json_schema": {"enum": [f"the city of {it}" for it in range(10_000)]}},
        {"json_schema": chain(100, lambda it: record(3, it))},
        {"json_schema": {"type": "string", "maxLength": 10**6}},
        {"regex": "|".join(f"word{it}" for it in range(10_000))},
        {"json_schema": all_of(4, lambda it: it)},
        {"json_schema": all_of(30, lambda it: {"properties": {it["pattern"]: it}})},
        {"json_schema": chain(30, lambda it: {"anyOf": [record(1, it), {"format": "date-time"}]})},
        {"json_schema": {"type": "integer", "multipleOf": 86_400}},
        {"json_schema": {"type": "number", "multipleOf": 0.0625}},
        {"regex": "abcd{100000}"},
        {"regex": r"[\s\S]{0,100000}"},
    ],
)
def test_large_constraints_that_users_write_are_within_the_limits(params, saying):
    assert saying(["x"]).generate("a", max_tokens=4, temperature=0, **params).token_ids


def test_the_tools_of_a_request_share_the_limits(saying):
    quote = '<|"|>'
    llm = saying(["x"], template="{# <|tool_call> #}a", control=[quote, "<|tool_call>"])

    def call(*schemas):
        tools = [{"name": f"f{at}", "parameters": it} for at, it in enumerate(schemas)]
        return llm.generate(ASK, tools=tools, tool_choice="required", max_tokens=4)

    assert call(record(400, {"type": "string"})).token_ids
    with pytest.raises(RequestError, match="too large"):
        call(*[record(200, {"type": "string"})] * 200)
    with pytest.raises(RequestError, match="too large"):
        defined = {"$defs": {"a": {"type": "null", "description": "a" * 500_000}}}
        call(record(200, {"$ref": "#/$defs/a"}) | defined)


def test_long_forced_text_is_spread_over_steps(saying):
    reply = saying(["x"]).generate("a", regex="a{100000}", max_tokens=2000, speculate=0)
    assert reply.text == "a" * 2000 and 4 < reply.stats.steps < 20


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_drafts_do_not_decide_whether_a_pattern_is_too_costly(seed, shared):
    pattern = r"(\w{1,12}\s?){1,100}"
    options = {"regex": pattern, "seed": seed, "max_tokens": 70, "ignore_eos": True}
    file = shared / "data" / "stories260k" / "stories260k-f32.gguf"
    with citric_rs.load(file, weights="f32") as llm:

        def outcome(speculate):
            """The text, and a mark where the reply failed."""
            texts = []
            try:
                texts.extend(it.text for it in llm.stream("Once", speculate=speculate, **options))
            except RequestError:
                texts.append("!")
            return "".join(texts)

        assert outcome(0) == outcome(4) == outcome("auto")
