"""Calls and thinking of LFM, Ministral 3, MiniCPM5 and gpt-oss, in their published templates."""

import random
import re
from typing import NamedTuple

import jsonschema
import pytest

from citric_rs import RequestError, ToolCall
from citric_rs.chat.calls.lfm2 import Lfm2
from citric_rs.chat.calls.minicpm5 import MiniCpm5
from citric_rs.chat.calls.ministral3 import Ministral3
from citric_rs.chat.channels import MARKERS
from citric_rs.chat.format import THINKING, ChatFormat
from citric_rs.replies.parser import ReplyParser

ASK = [{"role": "user", "content": "weather?"}]
WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "enum": ["Oslo", "Lima"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "note": {"type": "string", "maxLength": 4},
        "by-hour": {"type": "boolean"},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"name": "weather", "description": "Forecasts.", "parameters": WEATHER}, {"name": "time"}]
OSLO = {"city": "Oslo", "days": 2}
OSLO_JSON = '{"city": "Oslo", "days": 2}'


class Family(NamedTuple):
    markers: list[str]
    reply: list[str]
    """Thinks `Hm.`, then asks for the weather in `OSLO`."""


THINK = ["<think>", "</think>"]
LFM2 = Family(
    [*THINK, Lfm2.opener, Lfm2.closer],
    ["<think>", "Hm.", "</think>", Lfm2.opener, "[weather(city='Oslo', days=2)]", Lfm2.closer],
)
LFM3_CALL = "\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
LFM3_CALL += "<parameter=days>\n2\n</parameter>\n</function>\n"
FAMILIES = {
    "lfm2_5": LFM2,
    "lfm2_5_moe": LFM2,
    "lfm3": Family(
        [*THINK, "<tool_call>", "</tool_call>"],
        ["Hm.", "</think>", "<tool_call>", LFM3_CALL, "</tool_call>"],
    ),
    "ministral3": Family(
        ["[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"],
        ["[THINK]", "Hm.", "[/THINK]", "[TOOL_CALLS]", "weather", "[ARGS]", OSLO_JSON],
    ),
    "minicpm5": Family(
        [*THINK, "<function", "</function>", "<param", "</param>"],
        [
            *("<think>", "\nHm.\n", "</think>", "\n\n", "<function", ' name="weather">'),
            *('<param name="city">Oslo</param>', "<param", ' name="days">2', "</param>"),
            "</function>",
        ],
    ),
    "gpt_oss": Family(
        [*MARKERS, "<|call|>"],
        [
            # A script cannot repeat a token, so one of them spells the first header.
            *("<|channel|>analysis<|message|>", "Hm.", "<|end|>", "<|start|>"),
            *("<|channel|>", "commentary to=functions.weather ", "<|constrain|>", "json"),
            *("<|message|>", OSLO_JSON, "<|call|>"),
        ],
    ),
}


@pytest.fixture(scope="module")
def published(shared):
    return lambda name: (shared / f"data/chat-templates/more/{name}.jinja").read_text("utf-8")


@pytest.fixture
def speaking(saying, published):
    def load(name, reply=None, *, are_control=True):
        family = FAMILIES[name]
        control = family.markers if are_control else ()
        return saying([*(reply or family.reply), "</s>"], template=published(name), control=control)

    return load


def prompt_text(llm, chat):
    """Without spaces, since the scripted tokenizer puts one after each control token."""
    return llm.detokenize(llm.prompt_ids(chat), False).replace(" ", "")


# gpt-oss's markers are control tokens in every file.
SPELLINGS = [(it, True) for it in FAMILIES] + [(it, False) for it in FAMILIES if it != "gpt_oss"]


@pytest.mark.parametrize(("name", "are_control"), SPELLINGS)
def test_thinking_and_a_call_are_read_whole_and_streamed(name, are_control, speaking):
    llm = speaking(name, are_control=are_control)
    reply = llm.generate(ASK, tools=TOOLS, temperature=0)
    (call,) = reply.tool_calls
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hm.", "", "tool_calls")
    assert (call.name, call.arguments) == ("weather", OSLO)
    chunks = list(llm.stream(ASK, tools=TOOLS, temperature=0))
    assert [it for chunk in chunks for it in chunk.tool_calls] == [call]
    assert "".join(chunk.reasoning + chunk.text for chunk in chunks) == "Hm."


@pytest.mark.parametrize("name", FAMILIES)
def test_a_reply_goes_back_whole_and_in_order(name, speaking):
    calls = [ToolCall(f"call_{city}", "weather", {"city": city}) for city in ("Oslo", "Lima")]
    said = {"role": "assistant", "reasoning": "Pondering", "text": "Looking", "tool_calls": calls}
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": content}
        for call, content in zip(calls, ("sleet", "drizzle"), strict=True)
    ]
    prompt = prompt_text(speaking(name), [*ASK, said, *results])
    steps = "Oslo sleet Lima drizzle" if name == "gpt_oss" else "Oslo Lima sleet drizzle"
    words = ["Pondering", "Looking", *steps.split()]
    assert re.findall("|".join(words), prompt) == words


@pytest.mark.parametrize(
    ("name", "written"),
    [
        (
            "lfm2_5",
            '<think>Hm.</think><|tool_call_start|>[weather(city="Oslo",days=2)]<|tool_call_end|>',
        ),
        ("ministral3", '[THINK]Hm.[/THINK][TOOL_CALLS]weather[ARGS]{"city":"Oslo","days":2}</s>'),
        ("gpt_oss", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistantto=functions."),
    ],
)
def test_a_completion_goes_back_as_the_model_writes_one(name, written, speaking):
    llm = speaking(name)
    reply = llm.generate(ASK, tools=TOOLS, temperature=0)
    assert written in prompt_text(llm, [*ASK, reply, {"role": "tool", "content": "sleet"}])


@pytest.mark.parametrize("name", FAMILIES)
def test_what_is_sent_back_stays_text(name, speaking):
    llm, markers = speaking(name), FAMILIES[name].markers
    marker_ids = set(map(llm.tokenizer.control_id, markers))

    def chat(text):
        call = {"name": "weather", "arguments": {"city": text, "flags": [text]}}
        said = {"role": "assistant", "reasoning": text, "content": text, "tool_calls": [call]}
        return [*ASK, said, {"role": "tool", "content": text}]

    spelled = "".join(markers)
    plain, odd = (llm.prompt_ids(chat(text)) for text in ("a", spelled))
    assert [it for it in odd if it in marker_ids] == [it for it in plain if it in marker_ids]
    assert llm.detokenize(odd).count(spelled) == 5


@pytest.mark.parametrize(("name", "are_control"), SPELLINGS)
def test_a_choice_is_enforced_on_a_model_that_would_not_call(name, are_control, speaking):
    llm, keys, names = speaking(name, ["x"], are_control=are_control), set(), set()
    for seed in range(16):
        options = {"tools": TOOLS, "seed": seed, "max_tokens": 2000, "top_k": 0}
        (call,) = llm.generate(ASK, tool_choice="weather", **options).tool_calls
        jsonschema.validate(call.arguments, WEATHER)
        reply = llm.generate(ASK, tool_choice="required", **options)
        assert (reply.text, reply.reasoning, reply.finish_reason) == ("", None, "tool_calls")
        keys |= {key for it in (call, *reply.tool_calls) for key in it.arguments}
        names |= {call.name for call in reply.tool_calls}
    assert len(keys) > 3 and names == {"weather", "time"}


@pytest.mark.parametrize("name", FAMILIES)
def test_with_a_schema_too_the_reply_is_a_call_or_fits_it(name, speaking):
    llm, kinds = speaking(name, ["x"]), set()
    options = {"tools": TOOLS[1:], "json_schema": {"enum": [1]}, "top_k": 0, "max_tokens": 2000}
    for seed in range(16):
        reply = llm.generate(ASK, seed=seed, **options)
        kinds.add((reply.text, reply.finish_reason))
    assert kinds == {("1", "stop"), ("", "tool_calls")}


@pytest.mark.parametrize(
    ("name", "reply", "value"),
    [
        ("lfm2_5", ["'", "it\\'s, b=(", "')]"], "it's, b=("),
        ("minicpm5", ["Os", "lo", "</param>"], "Oslo"),
        ("minicpm5", ["<![CDATA[", "a</param>\n</function>", "]]>"], "a</param>\n</function>"),
    ],
)
def test_an_enforced_string_may_be_in_the_models_own_notation(name, reply, value, speaking):
    tools = [
        {"name": "f", "parameters": {"properties": {"a": {"type": "string"}}, "required": ["a"]}}
    ]
    made = speaking(name, reply).generate(ASK, tools=tools, tool_choice="f", temperature=0)
    assert [call.arguments for call in made.tool_calls] == [{"a": value}]


def minicpm(name="f", **arguments):
    parameters = (f'<param name="{key}">{value}</param>' for key, value in arguments.items())
    return f'<function name="{name}">{"".join(parameters)}</function>'


@pytest.mark.parametrize(
    ("form", "text", "answer", "calls"),
    [
        (
            Lfm2,
            "So <|tool_call_start|>[f(a={'b': True}, c=\"x\\ny\"), g.h()]<|tool_call_end|> then",
            "Sothen",
            [("f", {"a": {"b": True}, "c": "x\ny"}), ("g.h", {})],
        ),
        (Lfm2, "See [f](url).", None, []),
        (Lfm2, "<|tool_call_start|>[f(a=1, ", None, []),
        (
            Ministral3,
            'So[TOOL_CALLS]f[ARGS]{"a": "[TOOL_CALLS]g[ARGS]"}[TOOL_CALLS]g.h[ARGS]{}',
            "So",
            [("f", {"a": "[TOOL_CALLS]g[ARGS]"}), ("g.h", {})],
        ),
        (Ministral3, '[TOOL_CALLS][{"name": "f", "arguments": {}}]', "", [("f", {})]),
        (
            Ministral3,
            "[TOOL_CALLS]f[ARGS]{x[TOOL_CALLS]f[ARGS]{}",
            "[TOOL_CALLS]f[ARGS]{x",
            [("f", {})],
        ),
        (Ministral3, "[TOOL_CALLS]f[ARGS]", None, []),
        (Ministral3, '[TOOL_CALLS]f[ARGS]{"a": {"b": 1}', None, []),
        (
            MiniCpm5,
            f"So\n{minicpm(text=' 2 ', a=2, b=[True])}\n{minicpm('g.h')}",
            "So",
            [("f", {"text": " 2 ", "a": 2, "b": [True]}), ("g.h", {})],
        ),
        (
            MiniCpm5,
            minicpm(text="<![CDATA[</param></function>]]>"),
            "",
            [("f", {"text": "</param></function>"})],
        ),
        (MiniCpm5, minicpm(text="<![CDATA[]]>"), "", [("f", {"text": ""})]),
        (MiniCpm5, minicpm(a=1).removesuffix("</function>"), None, []),
        (MiniCpm5, "#include <functional>", None, []),
    ],
)
def test_text_is_sorted_alike_wherever_it_is_cut(form, text, answer, calls):
    """An `answer` of None is all of the text."""
    tools = {"f": {"properties": {"text": {"type": "string"}}}, "g.h": {}}
    for pieces in (0, 1, 3, 9, len(text)):
        cuts = sorted(random.Random(pieces).sample(range(len(text)), pieces))
        parser = ReplyParser(THINKING[2], False, form(), tools)
        parts = [parser.push(text[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        parts.append(parser.push("", last=True))
        assert "".join(it.text for it in parts) == (text if answer is None else answer)
        assert [call for it in parts for call in it.calls] == calls


def test_ministral_may_call_without_closing_its_thinking(speaking):
    tokens = [it for it in FAMILIES["ministral3"].reply if it != "[/THINK]"]
    reply = speaking("ministral3", tokens).generate(ASK, tools=TOOLS, temperature=0)
    assert (reply.reasoning, reply.text, reply.tool_calls[0].arguments) == ("Hm.", "", OSLO)


@pytest.mark.parametrize(
    ("tokens", "reasoning", "text"),
    [
        (["[THINK]", "Hm.", "[/THINK]", "Yes."], "Hm.", "Yes."),
        (["[/THINK]", "Yes", "[THINK]", " and no."], None, "Yes and no."),
    ],
)
def test_ministrals_markers_leave_no_text(tokens, reasoning, text, speaking):
    reply = speaking("ministral3", tokens).generate(ASK, temperature=0)
    assert (reply.reasoning, reply.text) == (reasoning, text)


def test_lfm3_answers_at_once_if_it_is_not_to_think(speaking):
    llm = speaking("lfm3", ["Yes."])
    reply = llm.generate(ASK, temperature=0, template_args={"enable_thinking": False})
    assert (reply.reasoning, reply.text) == (None, "Yes.")


def test_a_constraint_closes_thinking_that_the_template_always_opens(saying):
    llm = saying(["x"], template="{{ messages[0].content }}<think>\n", control=THINK)
    reply = llm.generate(ASK, regex="yes")
    assert (reply.text, reply.stats.prompt_tokens) == ("yes", len(llm.prompt_ids(ASK)) + 1)


@pytest.mark.parametrize(
    ("name", "family"),
    [
        *[("lfm2_5", "LFM2"), ("lfm2_5_moe", "LFM2"), ("lfm3", "LFM3"), ("gpt_oss", "gpt-oss")],
        *[("ministral3", "Ministral 3"), ("minicpm5", "MiniCPM5"), ("qwen3_coder", "Qwen3.5")],
    ],
)
def test_a_template_is_recognised(name, family, published):
    assert ChatFormat.of(published(name), None).call_form.family == family


def test_an_unconfirmed_form_gives_way_to_the_plain_one(published):
    for template in [
        published("smollm3"),
        "{{ '<|tool|>' + messages[0].tools + '<|/tool|>' }}",
        "{{ messages }}",
        "[TOOL_CALLS]f[CALL_ID]1[ARGS]{}",
    ]:
        assert ChatFormat.of(template, None).form_for_tools.family == "plain JSON"


@pytest.mark.parametrize(
    ("name", "tool", "message"),
    [
        ("lfm2_5", {"name": "a b"}, "function named 'a b'"),
        ("lfm2_5", {"name": "f", "parameters": {"required": ["a=b"]}}, "parameter named 'a=b'"),
        ("lfm2_5", {"name": "f", "parameters": {"required": [*map(str, range(201))]}}, "most 200"),
        ("minicpm5", {"name": 'a"b'}, "function named"),
        ("gpt_oss", {"name": "a b"}, "function named 'a b'"),
    ],
)
def test_what_a_form_cannot_write_is_refused(name, tool, message, speaking):
    with pytest.raises(RequestError, match=message):
        speaking(name).generate(ASK, tools=[tool], tool_choice="required")
