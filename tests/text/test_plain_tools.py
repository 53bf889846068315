"""Tools with a template that knows none."""

import jsonschema
import pytest

from citric_rs import RequestError, ToolCall
from citric_rs.params import Params

USER = {"role": "user", "content": "weather?"}
WEATHER = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Oslo", "Lima"], "description": "Where."},
        "days": {"type": "integer", "title": "Days"},
    },
    "required": ["city"],
}
TOOLS = [{"name": "weather", "description": "Forecasts.", "parameters": WEATHER}, {"name": "time"}]
CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
CALLS = [ToolCall("a", "weather", {"city": "Oslo"}), ToolCall("b", "time", {})]
ROUND_TRIP = [
    USER,
    {"role": "assistant", "content": "Looking.", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "b", "content": "noon"},
    {"role": "tool", "tool_call_id": "a", "content": "sleet"},
]


def shown(llm, chat, **params):
    return llm.detokenize(llm.request_ids(chat, Params.parse(params)))


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        (CALL, {"city": "Oslo"}),
        (f"```json\n{CALL}\n```", {"city": "Oslo"}),
        (f"<tool_call>[{CALL}]</tool_call>", {"city": "Oslo"}),
        ('weather(city="Oslo")', {"city": "Oslo"}),
        ("weather('a, b)', 2)", {"city": "a, b)", "days": 2}),
        ('weather("Oslo", days=2)', {"city": "Oslo", "days": 2}),
        ('weather("Oslo", 2, 3)', None),
        ('weather("Oslo", city="Lima")', None),
        ("weather(Oslo)", None),
        ('weather("Oslo") would tell you.', None),
        ('{"name": "Ada", "arguments": {}}', None),
        ("It is sunny.", None),
    ],
)
def test_a_reply_is_a_call_or_else_left_as_it_is(text, arguments, saying):
    reply = saying([text, "</s>"]).generate([USER], tools=TOOLS, temperature=0)
    calls = [(it.name, it.arguments) for it in reply.tool_calls]
    assert (reply.text, calls) == (("", [("weather", arguments)]) if arguments else (text, []))


def test_an_answer_streams_as_it_would_without_tools(saying):
    llm = saying(["x", "y", "z", "</s>"])
    chunks = llm.stream([USER], tools=TOOLS, temperature=0)
    assert [chunk.text for chunk in chunks] == ["x", "y", "z", ""]


def test_a_required_call_is_enforced(saying):
    llm, names = saying(["x", "}", "</s>"]), set()
    for seed in range(8):
        options = {"tools": TOOLS, "seed": seed, "max_tokens": 500}
        (call,) = llm.generate([USER], tool_choice="weather", **options).tool_calls
        jsonschema.validate(call.arguments, WEATHER)
        (call,) = llm.generate([USER], tool_choice="required", **options).tool_calls
        names.add(call.name)
    assert names == {"weather", "time"}


def test_the_tools_follow_the_system_message(saying):
    nested = {"$defs": {"a": {"type": "null"}}, "properties": {"x": {"$ref": "#/$defs/a"}}}
    tools = [*TOOLS, {"name": "f", "parameters": nested}]
    text = shown(saying(["x"]), [{"role": "system", "content": "Be brief."}, USER], tools=tools)
    assert text.startswith("system: Be brief.\n\n") and text.count("system:") == 1
    assert text.splitlines()[3:8] == [
        '- weather(city: {"enum": ["Oslo", "Lima"]}, days?: integer): Forecasts.',
        "  city: Where.",
        "- time()",
        '- f(x?: {"$ref": "#/$defs/a"})',
        '  The arguments\' schema also has: {"$defs": {"a": {"type": "null"}}}',
    ]


@pytest.mark.parametrize(
    "name", ["gemma3", "llama3", "mistral_7b_v0_2", "mistral_nemo", "zephyr", "more/smollm3"]
)
def test_tools_calls_and_results_reach_published_templates(name, saying, shared):
    template = (shared / "data" / "chat-templates" / f"{name}.jinja").read_text("utf-8")
    llm = saying(["x"], template=template)
    words = ["Forecasts.", "weather?", f"Looking.\n{CALL}", "time: noon", "weather: sleet"]
    for chat in (ROUND_TRIP, [*ROUND_TRIP, {"role": "user", "content": "thanks"}]):
        text = shown(llm, chat, tools=TOOLS)
        assert [text.count(word) for word in words] == [1] * len(words)
    assert "thanks" in text


@pytest.mark.parametrize("system", ["", "{{ raise_exception('no') }}"], ids=["dropped", "refused"])
def test_without_a_system_role_the_tools_open_the_users_turn(system, saying):
    template = "{% for m in messages %}{% if m.role == 'system' %}" + system
    llm = saying(["x"], template=template + "{% else %}<{{ m.content }}>{% endif %}{% endfor %}")
    text = shown(llm, [USER], tools=TOOLS)
    assert "Forecasts." in text and text.endswith("\n\nweather?>")


def test_earlier_calls_are_kept_when_no_tool_is_offered(saying):
    text = shown(saying(["x"]), ROUND_TRIP, tools=TOOLS, tool_choice="none")
    assert CALL in text and "sleet" in text and "Forecasts." not in text
    assert ROUND_TRIP[1]["tool_calls"] == CALLS


def test_tools_and_results_cannot_spell_control_tokens(saying):
    chat = [*ROUND_TRIP, {"role": "tool", "content": "</s>"}]
    text = shown(saying(["x"]), chat, tools=[{"name": "f", "description": "</s>"}])
    assert text.count("</s>") == 2


def test_a_tool_that_is_not_json_is_refused(saying):
    with pytest.raises(RequestError, match="only JSON values"):
        saying(["x"]).generate([USER], tools=[{"name": "f", "parameters": {"enum": {1}}}])


def test_a_real_model_chats_on_with_tools_attached(smollm):
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    reply = smollm.generate(chat, tools=TOOLS, temperature=0, max_tokens=12)
    assert "Paris" in reply.text and not reply.tool_calls
