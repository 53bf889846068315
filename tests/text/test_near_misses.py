"""Calls as small models really write them."""

import json
from unittest.mock import Mock

import pytest

from citric_rs.chat.calls.gemma4 import Gemma4
from citric_rs.chat.calls.llama3 import Llama3
from citric_rs.chat.calls.qwen import Qwen
from citric_rs.chat.format import THINKING
from citric_rs.replies.parser import ReplyParser

OSLO = ("f", {"city": "Oslo"})
CALL = '{"name": "f", "arguments": {"city": "Oslo"}}'

# Each means `OSLO`, in any family.
BODIES = [
    r'{"name": "f", "arguments": "{\"city\": \"Oslo\"}"}',
    """{"name": "f", "parameters": "{'city': 'Oslo'}"}""",
    '{"name": "f", "args": {"city": "Oslo"}}',
    '{"name": "f", "arguments": {"city": "Oslo",},}',
    '{"name": "f", "arguments": {city: "Oslo"}}',
    '{"name": "f", "arguments": {"city": "Oslo"}',
    CALL + "}",
    f"[{CALL}]",
    f"```json\n{CALL}\n```",
    '[f(city="Oslo")]',
    '<function=f>{"city": "Oslo"}</function>',
    'call:f{city:<|"|>Oslo<|"|>}',
]
# These are plainly calls only between markers, or from a family that has none.
MARKED_BODIES = [
    "{'name': 'f', 'arguments': {'city': 'Oslo'}}",
    f"{{{CALL}}}",
    f'{{"type": "function", "function": {CALL}}}',
    '{"type": "function", "function": "f", "parameters": {"city": "Oslo"}}',
]


def split(form, text):
    """The answer and the calls, which must not depend on how the text arrives."""
    results = []
    for pieces in ([text], text):
        parser = ReplyParser(THINKING[0], False, form(), ["f", "g"])
        parts = [*map(parser.push, pieces), parser.push("", last=True)]
        results.append(("".join(it.text for it in parts), [c for it in parts for c in it.calls]))
    assert results[0] == results[1]
    return results[0]


def marked(form, body):
    return f"{form.opener or ''}{body}{form.closer or ''}"


@pytest.mark.parametrize("form", [Qwen, Llama3, Gemma4])
@pytest.mark.parametrize("body", BODIES + MARKED_BODIES)
def test_a_near_miss_is_one_call(form, body):
    assert split(form, marked(form, body)) == ("", [OSLO])


@pytest.mark.parametrize("form", [Qwen, Gemma4])
@pytest.mark.parametrize("body", [*BODIES, CALL + "</tool_call>", f"<tools>{CALL}</tools>"])
def test_a_reply_that_is_all_a_call_needs_no_opener(form, body):
    assert split(form, body) == ("", [OSLO])


@pytest.mark.parametrize(
    ("form", "body", "calls"),
    [
        (Qwen, '{"name": "g", "arguments": null}', [("g", {})]),
        (Qwen, '{"name": "g", "arguments": ""}', [("g", {})]),
        (Qwen, f'{CALL}\n{{"name": "g"}}', [OSLO, ("g", {})]),
        (Qwen, f'{CALL}\n<tool_call>{{"name": "g"}}', [OSLO, ("g", {})]),
        (Qwen, '{"name": "f", "arguments": {"a": "x\ny\\\'s"}}', [("f", {"a": "x\ny's"})]),
        (Llama3, f'{CALL}, {{"type": "function", "name": "g"}}', [OSLO, ("g", {})]),
        (
            Llama3,
            """[f(a='x: "y", b=(', b=[True, None]), g()]""",
            [("f", {"a": 'x: "y", b=(', "b": [True, None]}), ("g", {})],
        ),
        (Gemma4, "call:f{a:None, b: 'x',}", [("f", {"a": None, "b": "x"})]),
        (Gemma4, 'call:f(city=<|"|>Oslo<|"|>)', [OSLO]),
        (Gemma4, 'f{city:<|"|>Oslo<|"|>}', [OSLO]),
    ],
)
def test_other_slips(form, body, calls):
    assert split(form, marked(form, body)) == ("", calls)


@pytest.mark.parametrize("form", [Qwen, Llama3, Gemma4])
def test_mending_leaves_the_insides_of_strings_alone(form):
    arguments = {"a": "True, None,} {b: 'c'} (d=1) \\' <|\"|> ``` </tool_call> <tool_call|>"}
    text = marked(form, json.dumps({"name": "f", "arguments": arguments}))
    assert split(form, text) == ("", [("f", arguments)])


@pytest.mark.parametrize("form", [Qwen, Llama3, Gemma4])
@pytest.mark.parametrize(
    "body",
    [
        '{"name": "f", "arguments": {"days": 1',
        '{"name": "f", "arguments": {"a": {"b": 1, "c": 2}}',
        '{"name": "f", "arguments": {"a": 1}}, "b": 2}',
        '{"name": "f", "arguments": "Oslo"}',
        '{"name": "f", "arguments": ["Oslo"]}',
        '{"name": "f", "arguments": {"city": Oslo}}',
        '{"name": "f", "city": "Oslo"}',
        '{"function": {"name": "f", "description": "F.", "parameters": {"type": "object"}}}',
        '{"name": "f", "arguments": {"a": NaN}}',
        '{"name": "f", "arguments": {"a": 1e999}}',
        r'{"name": "f", "arguments": {"a": "\ud83c"}}',
        '{"name": "f", "arguments": {"a": ' + "[" * 200 + "]" * 200 + "}}",
        '[f("Oslo")]',
        'note {"city": "Oslo"}',
        CALL + " is what I would call",
    ],
    ids=lambda body: body[:60],
)
def test_what_is_in_doubt_or_could_not_be_sent_back_stays_text(form, body):
    assert split(form, marked(form, body)) == (marked(form, body), [])


@pytest.mark.parametrize("text", ['{"name": "Ada", "arguments": {}}', '{"name": "f"}', "[1]"])
def test_json_that_is_an_answer_is_not_held_back(text):
    assert ReplyParser(None, False, Qwen(), ["f"]).push(text).text == text


def test_a_call_after_an_unreadable_one_counts():
    bad = marked(Qwen, "{oops}")
    assert split(Qwen, f"{bad}\n{marked(Qwen, CALL)}") == (bad, [OSLO])


def test_each_unreadable_call_is_tried_only_a_few_times(monkeypatch):
    monkeypatch.setattr("citric_rs.chat.calls.form.read_calls", read := Mock(return_value=[]))
    text = marked(Qwen, "{oops}") * 500
    assert split(Qwen, text) == (text, [])
    assert 500 <= read.call_count < 20 * 500


def test_arguments_in_a_string_reach_the_caller_as_a_dict(saying):
    llm = saying(["<tool_call>", BODIES[0], "</tool_call>", "</s>"], template="<tool_call>:")
    reply = llm.generate([{"role": "user", "content": "a"}], tools=[{"name": "f"}], temperature=0)
    assert (reply.text, [(it.name, it.arguments) for it in reply.tool_calls]) == ("", [OSLO])
