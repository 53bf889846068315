"""Qwen3.5's calls and thinking, in its published template."""

import jsonschema
import pytest

from citric_rs import RequestError
from citric_rs.chat.calls.xml import Xml

ASK = [{"role": "user", "content": "weather?"}]
UNIT = {"enum": ["C", "2"], "title": "Unit"}


def call(name="f", **arguments):
    parameters = (f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"\n<function={name}>\n{''.join(parameters)}</function>\n"


@pytest.fixture
def speaking(saying, shared):
    template = (shared / "data" / "chat-templates" / "more" / "qwen3_5.jinja").read_text()
    return lambda reply: saying(reply, template=template)


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "string"}, "2", "2"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "string"}, "  two\n\nlines\n", "  two\n\nlines\n"),
        ({"type": "string"}, "a </parameter> b", "a </parameter> b"),
        ({"type": "string"}, "", ""),
        ({"type": "string", "pattern": "^[0-9]+$"}, "2024", "2024"),
        ({"type": "string", "maxLength": 4}, '"a"', "a"),
        ({"type": "integer"}, "2", 2),
        ({"type": "integer"}, "two", "two"),
        ({"type": "number"}, "-2.5", -2.5),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '[1, "a"]', [1, "a"]),
        ({"type": "object"}, "{'a': None}", {"a": None}),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"$ref": "#/$defs/Unit"}, "2", "2"),
        ({"$ref": "#/$defs/Loop"}, "2", 2),
        (None, "[1]", [1]),
        (None, "Oslo (Norway)", "Oslo (Norway)"),
    ],
    ids=str,
)
def test_the_schema_says_what_a_value_is(schema, text, expected):
    definitions = {"Unit": UNIT, "Loop": {"$ref": "#/$defs/Loop"}}
    tools = {"f": {"properties": {"a": schema} if schema else {}, "$defs": definitions}}
    ((_, arguments),) = Xml().read(call(a=text), tools)
    assert repr(arguments) == repr({"a": expected})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<function=f><parameter=a>1</parameter></function>", [("f", {"a": 1})]),
        (call() + call("g", b=2), [("f", {}), ("g", {"b": 2})]),
        ('{"name": "f", "arguments": {"a": 1}}', [("f", {"a": 1})]),
        ("<function=f>\n<parameter=a>\n1\n</parameter>\n", []),
        ("<function=f>\n<parameter=a>\ncut sho", []),
        (call(a=1) + "and more", []),
    ],
)
def test_near_misses(text, expected):
    assert Xml().read(text, {"f": {}}) == expected


def test_thinking_then_a_call_that_can_be_answered(speaking):
    llm = speaking(["hm\n", "</think>", "<tool_call>", call(a="007", b=7), "</tool_call>", "</s>"])
    schema = {"properties": {"a": {"type": "string"}, "b": {"type": "integer"}}}
    tools = [{"name": "f", "parameters": schema}]
    reply = llm.generate(ASK, tools=tools, temperature=0)
    (made,) = reply.tool_calls
    assert (reply.reasoning, reply.text, made.arguments) == ("hm", "", {"a": "007", "b": 7})

    chat = [*ASK, {"role": "assistant", "tool_calls": [made]}, {"role": "tool", "content": "ok"}]
    assert call(a="007", b=7) in llm.detokenize(llm.prompt_ids(chat), False)


def test_a_choice_is_enforced_and_does_not_stand_inside_the_thinking(speaking):
    llm, seen = speaking(["x", "</parameter>", "</s>"]), set()
    schema = {
        "type": "object",
        "properties": {
            "text": {"type": "string"},
            "unit": {"$ref": "#/$defs/Unit"},
            "days": {"type": "integer", "minimum": 1, "maximum": 9},
            "note": {"type": "string", "maxLength": 4},
            "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
        },
        "required": ["unit"],
        "$defs": {"Unit": UNIT},
    }
    options = {"tools": [{"name": "f", "parameters": schema}], "tool_choice": "f", "top_k": 0}
    for seed in range(24):
        reply = llm.generate(ASK, seed=seed, max_tokens=2000, **options)
        (made,) = reply.tool_calls
        jsonschema.validate(made.arguments, schema)
        seen |= made.arguments.keys()
    assert seen == schema["properties"].keys()
    closed = llm.prompt_ids(ASK, {"tools": [{"type": "function", "function": options["tools"][0]}]})
    assert reply.stats.prompt_tokens > len(closed)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"anyOf": [{"required": ["a"]}]}, "anyOf cannot be enforced"),
        ({"properties": {"a>b": {}}}, "parameter named 'a>b'"),
        ({"required": "a"}, "list of names"),
    ],
)
def test_what_tags_cannot_enforce_is_refused(schema, message, speaking):
    with pytest.raises(RequestError, match=message):
        speaking(["x"]).generate(ASK, tools=[{"name": "f", "parameters": schema}], tool_choice="f")
