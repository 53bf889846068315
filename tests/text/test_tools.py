"""Calls to tools and thinking, in the published templates of each family."""

import json
import random

import jsonschema
import pytest

from citric_rs import RequestError
from citric_rs.chat.calls.gemma4 import Gemma4
from citric_rs.chat.calls.llama3 import Llama3
from citric_rs.chat.calls.qwen import Qwen
from citric_rs.chat.format import THINKING
from citric_rs.replies.parser import ReplyParser

ASK = [{"role": "user", "content": "weather?"}]
WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "enum": ["Oslo", "Lima"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "note": {"type": "string", "maxLength": 4},
    },
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "Forecasts.", "parameters": WEATHER},
    },
    {"name": "time", "description": "The clock."},
]
GEMMA_CONTROL = [
    "<|tool_call>",
    "<tool_call|>",
    '<|"|>',
    "<|channel>",
    "<channel|>",
    "<|tool_response>",
]
FAMILIES = {
    "qwen3": (
        [
            "<tool_call>",
            '\n{"name": "weather", "arguments": {"city": "Oslo"}}\n',
            "</tool_call>",
            "</s>",
        ],
        [],
    ),
    "llama3_1": (
        ["<|python_tag|>", '{"name": "weather", ', '"parameters": {"city": "Oslo"}}', "<|eom_id|>"],
        ["<|python_tag|>", "<|eom_id|>"],
    ),
    "gemma4": (
        [
            "<|tool_call>",
            'call:weather{city:<|"|>Oslo',
            '<|"|>',
            "}",
            "<tool_call|>",
            "<|tool_response>",
        ],
        GEMMA_CONTROL,
    ),
}


@pytest.fixture
def speaking(saying, shared):
    def load(family, reply=None):
        template = (shared / "data" / "chat-templates" / f"{family}.jinja").read_text()
        return saying(reply or FAMILIES[family][0], template=template, control=FAMILIES[family][1])

    return load


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_is_read_and_can_be_answered(family, speaking):
    llm = speaking(family)
    reply = llm.generate(ASK, tools=TOOLS, temperature=0)
    (call,) = reply.tool_calls
    assert (reply.text, reply.finish_reason) == ("", "tool_calls")
    assert (call.name, call.arguments) == ("weather", {"city": "Oslo"})
    assert [
        it for chunk in llm.stream(ASK, tools=TOOLS, temperature=0) for it in chunk.tool_calls
    ] == [call]

    chat = [
        *ASK,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call.id, "content": "sleet"},
    ]
    assert all(word in llm.detokenize(llm.prompt_ids(chat)) for word in ("Oslo", "sleet"))
    assert llm.generate(chat, tools=TOOLS, temperature=0).tool_calls[0].id != call.id
    plain = llm.generate(ASK, tools=TOOLS, tool_choice="none", temperature=0, max_tokens=4)
    assert not plain.tool_calls and plain.stats.prompt_tokens < reply.stats.prompt_tokens - 100


@pytest.mark.parametrize("family", FAMILIES)
def test_a_choice_is_enforced_on_a_model_that_would_not_call(family, speaking):
    llm, names = speaking(family, ["x", "</s>"]), set()
    for seed in range(12):
        options = {"tools": TOOLS, "seed": seed, "max_tokens": 2000, "top_k": 0}
        (call,) = llm.generate(
            ASK, tool_choice={"function": {"name": "weather"}}, **options
        ).tool_calls
        jsonschema.validate(call.arguments, WEATHER)
        reply = llm.generate(ASK, tool_choice="required", **options)
        assert (reply.text, reply.finish_reason) == ("", "tool_calls")
        names |= {call.name for call in reply.tool_calls}
    assert names == {"weather", "time"}


def test_gemma_is_held_to_its_own_notation(speaking):
    llm = speaking("gemma4", ["x", '<|"|>', "]", "}"])
    schema = {
        "properties": {"a": {"type": "array", "items": {"type": "string"}}},
        "required": ["a"],
    }
    opening = {llm.tokenizer.control_id('<|"|>'): 9.0}
    reply = llm.generate(
        ASK,
        tools=[{"name": "f", "parameters": schema}],
        tool_choice="f",
        temperature=0,
        logit_bias=opening,
    )
    assert (
        llm.detokenize(reply.token_ids, False)
        == '<|tool_call>call:f{a:[<|"|>]}x<|"|>]}<tool_call|>'
    )
    assert reply.tool_calls[0].arguments == {"a": ["]}x"]}


def test_with_a_schema_too_the_reply_is_a_call_or_fits_it(speaking):
    options = {"tools": TOOLS, "json_schema": {"enum": [1, 2]}, "temperature": 0}
    assert speaking("qwen3").generate(ASK, **options).finish_reason == "tool_calls"
    assert speaking("qwen3", ["<0x32>", "</s>"]).generate(ASK, **options).text == "2"


@pytest.mark.parametrize(
    ("family", "tokens"),
    [
        ("qwen3", ["<think>", "\nhm END\n", "</think>", "\n\n"]),
        ("gemma4", ["<|channel>", "thought\nhm END\n", "<channel|>"]),
    ],
)
def test_thinking_comes_apart_from_the_answer(family, tokens, speaking):
    llm = speaking(family, [*tokens, "yes END", "</s>"])
    reply = llm.generate(ASK, temperature=0, stop="END", template_args={"enable_thinking": True})
    assert (reply.reasoning, reply.text) == ("hm END", "yes ")
    assert llm.generate("a", temperature=0).reasoning is None


def test_thinking_that_the_template_opens_counts(saying):
    llm = saying(["hm", "</think>", "yes", "</s>"], template="{{ messages[0].content }}<think>\n\n")
    reply = llm.generate(ASK, temperature=0)
    assert (reply.reasoning, reply.text) == ("hm", "yes")


def qwen_call(**arguments):
    return f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        (
            Qwen,
            f"<think>\na\n\nb\n</think>\n\nSo:\n{qwen_call(x=1)}\n{qwen_call(x='</tool_call>')}",
            ("a\n\nb", "So:", [{"x": 1}, {"x": "</tool_call>"}]),
        ),
        (Qwen, " 1 <to be <think> \n", ("", " 1 <to be <think> \n", [])),
        (Qwen, "a <tool_call>{oops}</tool_call> b", ("", "a <tool_call>{oops}</tool_call> b", [])),
        (Qwen, '<tool_call>{"name": "f", "argu', ("", '<tool_call>{"name": "f", "argu', [])),
        (Qwen, "<think>cut sho", ("cut sho", "", [])),
        (Llama3, ' {"name": "f", "parameters": {"x": 1}}; {"name": "f"}', ("", "", [{"x": 1}, {}])),
        (Llama3, '{"name": "Ada"}', ("", '{"name": "Ada"}', [])),
        (
            Gemma4,
            '<|tool_call>call:f{a:[1,true],b:{c:<|"|>x:"y",{z:\n<|"|>}}<tool_call|>',
            ("", "", [{"a": [1, True], "b": {"c": 'x:"y",{z:\n'}}]),
        ),
    ],
)
def test_text_is_sorted_alike_wherever_it_is_cut(form, text, expected):
    for pieces in (0, 1, 3, 9, len(text)):
        cuts = sorted(random.Random(pieces).sample(range(len(text)), pieces))
        parser = ReplyParser(THINKING[0], False, form(), ["f"])
        parts = [parser.push(text[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        parts.append(parser.push("", last=True))
        calls = [arguments for part in parts for _, arguments in part.calls]
        assert (
            "".join(it.reasoning for it in parts),
            "".join(it.text for it in parts),
            calls,
        ) == expected


def test_refusals(saying, speaking):
    for llm, prompt, params, message in [
        (saying(["x"], template=None), ASK, {"tools": TOOLS}, "no chat template"),
        (qwen := speaking("qwen3"), "text", {"tools": TOOLS}, "chat messages"),
        (qwen, ASK, {"tools": TOOLS, "tool_choice": "news"}, "no such tool"),
        (qwen, ASK, {"tool_choice": "required"}, "no such tool"),
        (qwen, ASK, {"tools": [{"type": "web_search"}]}, "must be a function"),
        (qwen, ASK, {"tools": TOOLS * 2}, "twice"),
    ]:
        with pytest.raises(RequestError, match=message):
            llm.generate(prompt, **params)
