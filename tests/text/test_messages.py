"""Messages as clients send them, and our own replies sent back."""

import dataclasses
import json
import re

import pytest

import scripted
from citric_rs import Completion, Logprob, RequestError, Stats, ToolCall
from citric_rs.chat.format import ChatFormat
from citric_rs.chat.prompt import encode_chat
from citric_rs.text import tokenizer

USER = {"role": "user", "content": "weather?"}
CALLS = [ToolCall("call_a", "f", {"city": "Oslo"}), ToolCall("call_b", "f", {"city": "Lima"})]
RESULTS = [
    {"role": "tool", "tool_call_id": "call_a", "content": "sleet"},
    {"role": "tool", "tool_call_id": "call_b", "content": "drizzle"},
]
WITH_TOOLS = """gemma4 llama3_1 llama3_2 qwen2_5 qwen3 qwen3_instruct_2507 more/granite4_1"""


@pytest.fixture(scope="module")
def rendered():
    vocab = tokenizer.Tokenizer(scripted.backend(), named_tokens={"eos_token": "</s>"})

    def render(template, messages, **variables):
        ids = encode_chat(ChatFormat.of(template, vocab), vocab, messages, variables)
        return b"".join(map(vocab.piece, ids[1:])).decode().removeprefix(" ")

    return render


@pytest.fixture(scope="module")
def published(shared):
    folder = shared / "data" / "chat-templates"
    return lambda name: (folder / f"{name}.jinja").read_text("utf-8")


def sent_back(text, calls=(), reasoning=None):
    """One reply, in each shape that we give it."""
    stats = Stats(1, 0, 1, 1, 0, 0, 0.0, 0.0)
    reply = Completion(text, [5], "stop", [Logprob(5, -1.0, [])], stats, list(calls), reasoning)
    fields = {field.name: getattr(reply, field.name) for field in dataclasses.fields(reply)}
    served = [
        {
            "id": it.id,
            "type": "function",
            "function": {"name": it.name, "arguments": json.dumps(it.arguments)},
        }
        for it in calls
    ]
    shapes = [
        {"content": text, "reasoning": reasoning, "tool_calls": reply.tool_calls},
        fields,
        dataclasses.asdict(reply),
        {
            "content": text or None,
            "refusal": None,
            "reasoning_content": reasoning,
            "tool_calls": served or None,
        },
    ]
    return [reply, *({"role": "assistant", **shape} for shape in shapes)]


def test_parts_are_set_apart_by_a_line_break(rendered):
    parts = [{"type": "text", "text": text} for text in ("Add 12", "", "34 is not needed")]
    text = rendered("{{ messages[0].content }}", [USER | {"content": parts}])
    assert text == "Add 12\n34 is not needed"


@pytest.mark.parametrize("text", ["Sunny.", ""])
def test_an_answer_reaches_every_template(rendered, shared, text):
    files = sorted(shared.glob("data/chat-templates/*.jinja"))
    assert files
    for template in (file.read_text("utf-8") for file in files):
        expected = rendered(template, [USER, {"role": "assistant", "content": text}, USER])
        assert text in expected
        for message in sent_back(text):
            assert rendered(template, [USER, message, USER]) == expected


@pytest.mark.parametrize("name", WITH_TOOLS.split())
@pytest.mark.parametrize("text", ["Looking.", ""])
def test_calls_reach_the_template_with_their_text_and_results(rendered, published, name, text):
    template = published(name)
    assert ChatFormat.of(template, None).call_form
    (prompt,) = {rendered(template, [USER, it, *RESULTS]) for it in sent_back(text, CALLS)}
    assert all(prompt.count(word) == 1 for word in ("Oslo", "Lima", "sleet", "drizzle"))
    assert text in prompt


@pytest.mark.parametrize("name", ["qwen3", "gemma4", "more/qwen3_5", "more/lfm2_5_moe"])
def test_reasoning_reaches_the_template_under_the_name_that_it_reads(rendered, published, name):
    for message in sent_back("", CALLS, "Pondering."):
        assert rendered(published(name), [USER, message, *RESULTS]).count("Pondering.") == 1


@pytest.mark.parametrize(
    "results",
    [RESULTS, RESULTS[::-1], [{"role": "tool", "content": it["content"]} for it in RESULTS]],
    ids=["in order", "reversed", "without ids"],
)
def test_llama_gets_each_result_after_its_own_call(rendered, published, results):
    messages = [USER, {"role": "assistant", "tool_calls": CALLS}, *results]
    prompt = rendered(published("llama3_1"), messages)
    assert re.findall("Oslo|Lima|sleet|drizzle", prompt) == ["Oslo", "sleet", "Lima", "drizzle"]
    assert messages[1]["tool_calls"] == CALLS


def test_mistral_gets_ids_of_the_length_that_it_demands(rendered, published):
    messages = [USER, {"role": "assistant", "tool_calls": CALLS}, *RESULTS]
    ids = re.findall(r'id": "(\w{9})"', rendered(published("mistral_nemo"), messages))
    assert ids[:2] == ids[2:] and len(set(ids)) == 2


@pytest.mark.parametrize("role", ["User", " user ", "user.", "human"])
def test_a_message_is_never_dropped_for_its_role(rendered, published, role):
    messages = [USER | {"role": role}]
    with pytest.raises(RequestError, match=f"role is '{role}'; use one of system, user"):
        rendered(published("qwen2_5"), messages)
    assert f"{role}: weather?" in rendered(scripted.TEMPLATE, messages)


def test_a_real_reply_goes_back_as_it_came(saying):
    call = '{"name": "f", "arguments": {"a": 1}}'
    words = ["<think>", "hm", "</think>", "so", "<tool_call>", call, "</tool_call>", "</s>"]
    template = """{# <tool_call> #}{% for m in messages[1:] %}
        {{- [m.reasoning_content, m.content, m.tool_calls[0].function] | tojson }}{% endfor %}:"""
    llm = saying(words, template=template)
    reply = llm.generate([USER], tools=[{"name": "f"}], temperature=0, logprobs=1)
    for message in (reply, {"role": "assistant", **dataclasses.asdict(reply)}):
        assert llm.prompt_ids([USER, message]) == llm.tokenize(f'["hm", "so", {call}]:')


def nested(depth):
    return json.loads('{"a": ' * depth + "1" + "}" * depth)


def calling(arguments):
    return [USER, {"role": "assistant", "tool_calls": [{"name": "f", "arguments": arguments}]}]


LOOP = []
LOOP.append(LOOP)


@pytest.mark.parametrize(
    ("messages", "params"),
    [
        (calling(nested(600)), {}),
        (calling(json.dumps(nested(600))), {}),
        ([USER | {"extra": LOOP}], {}),
        ([USER], {"template_args": {"a": nested(600)}}),
        ([USER], {"tools": [{"name": "f", "examples": nested(600)}]}),
    ],
    ids=["arguments", "arguments as JSON", "a loop", "template_args", "tools"],
)
def test_deep_values_are_refused(saying, messages, params):
    llm = saying(["x"], template="<tool_call>{{ messages | tojson }}")
    with pytest.raises(RequestError, match="nested more than 100 deep"):
        llm.generate(messages, **params)


@pytest.mark.parametrize("name", WITH_TOOLS.split())
def test_the_deepest_arguments_that_we_return_are_rendered(rendered, published, name):
    from citric_rs.chat.calls.reader import read_calls

    def read(depth):
        return read_calls(json.dumps({"name": "f", "arguments": nested(depth)}), ["f"])

    deepest = max(depth for depth in range(1, 120) if read(depth))
    assert rendered(published(name), calling(nested(deepest))).count("{") >= deepest > 90


def test_too_many_messages_or_values_are_refused_before_the_template_runs(rendered):
    template = "{{ messages | length }}"
    assert rendered(template, [USER] * 10_000) == "10000"
    with pytest.raises(RequestError, match="130,000 messages, and the limit is 10,000"):
        rendered(template, [USER] * 130_000)
    with pytest.raises(RequestError, match="200,000 JSON values"):
        rendered(template, [USER], numbers=[0] * 200_000)
