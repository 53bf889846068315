"""gpt-oss's replies, which are runs of messages in channels."""

import re

import pytest

import citric_rs
import scripted
from citric_rs.chat.channels import FINAL_HEADER, MARKERS
from citric_rs.replies.channel_parser import ChannelParser

ASK = [{"role": "user", "content": "a"}]
CONTROL = [*MARKERS, "<|return|>", "<|call|>"]
THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
CALL = [("f", {"a": 1})]

# A script cannot repeat a token, so one of them spells the first header.
REPLY = ["<|channel|>analysis<|message|>", "Hm END", "<|end|>", "<|start|>"]
REPLY += ["<|channel|>", "final", "<|message|>", "Yes END", "<|return|>", "more"]


@pytest.fixture
def template(shared):
    return (shared / "data/chat-templates/more/gpt_oss.jinja").read_text("utf-8")


def sort(pieces, prompt_end="<|start|>assistant", tools=("f",)):
    parser = ChannelParser(prompt_end, tools)
    parts = [*map(parser.push, pieces), parser.push("", last=True)]
    calls = [call for it in parts for call in it.calls]
    return "".join(it.reasoning for it in parts), "".join(it.text for it in parts), calls


def tokens(text):
    return re.findall(r"<\|\w+\|>|.", text, re.DOTALL)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{THOUGHT}{FINAL_HEADER}Yes.", ("Hm.", "Yes.", [])),
        (f"{THOUGHT}{THOUGHT}<|channel|>fin", ("Hm.\n\nHm.", "", [])),
        ("<|channel|>final <|constrain|>json<|message|>{}", ("", "{}", [])),
        (f"<|channel|>commentary to=assistant{THOUGHT}{FINAL_HEADER}Yes.", ("Hm.", "Yes.", [])),
        (f"<|channel|>analysis<|message|>Hm.{FINAL_HEADER}Yes.", ("Hm.", "Yes.", [])),
        ("to be brief", ("", "to be brief", [])),
        (
            f'{THOUGHT}<|channel|>commentary to=functions.f <|constrain|>json<|message|>{{"a": 1}}',
            ("Hm.", "", CALL),
        ),
        (' to=functions.f<|channel|>commentary json<|message|>{"a": 1}', ("", "", CALL)),
        ('<|channel|>analysis to=f<|message|>{"a": 1}<|end|>', ("", "", CALL)),
        (
            "<|channel|>commentary<|message|>Looking.<|end|>"
            '<|start|>assistant to=functions.f<|channel|>commentary<|message|>{"a": 1}',
            ("", "Looking.", CALL),
        ),
        ('<|channel|>commentary to=functions.f<|message|>{"a": ', ("", '{"a": ', [])),
        ("<|channel|>analysis to=python<|message|>print(1)", ("print(1)", "", [])),
    ],
)
def test_messages_are_sorted_by_their_headers(text, expected):
    assert sort([text]) == sort(tokens(text)) == expected


def test_a_marker_spelled_in_several_tokens_is_text():
    assert sort([*tokens(FINAL_HEADER), "Write <|", "end|>."]) == ("", "Write <|end|>.", [])


def test_without_tools_there_are_no_calls():
    assert sort(["<|channel|>commentary to=functions.f<|message|>{}"], tools=()) == ("", "{}", [])


def test_the_prompt_may_open_a_channel():
    opened = "<|start|>assistant<|channel|>analysis<|message|>"
    assert sort(["Hm.", "<|end|>", FINAL_HEADER, "Yes."], opened) == ("Hm.", "Yes.", [])


@pytest.mark.parametrize("is_gguf", [False, True])
def test_a_reply_runs_past_the_end_of_its_thinking(is_gguf, template, tmp_path):
    if is_gguf:
        keys = {"chat_template": template}
        model = scripted.write_gguf(tmp_path, REPLY, control=CONTROL, keys=keys)
    else:
        model = scripted.write(tmp_path, REPLY, control=CONTROL, template=template)
    with citric_rs.load(model, threads=1) as llm:
        ends = {llm.detokenize([id_], False) for id_ in llm.stop_tokens}
        assert ends & set(CONTROL) == {"<|return|>", "<|call|>"}
        reply = llm.generate(ASK, temperature=0)
        assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hm END", "Yes END", "stop")
        chunks = list(llm.stream(ASK, temperature=0, stop="END"))
        assert "".join(chunk.reasoning + chunk.text for chunk in chunks) == "Hm ENDYes "


def test_the_same_token_ends_phis_turn(saying):
    template = "<|user|>{{ messages[0].content }}<|end|><|assistant|>"
    llm = saying(["Yes.", "<|end|>", "more"], template=template, control=["<|end|>"])
    assert llm.generate(ASK, temperature=0).text == "Yes."


@pytest.mark.parametrize(
    ("constraint", "text"),
    [({"json_schema": {"const": "<|end|>"}}, '"<|end|>"'), ({"regex": " to=x"}, " to=x")],
)
def test_a_constrained_reply_stands_in_the_final_channel(constraint, text, saying, template):
    llm = saying(REPLY, template=template, control=CONTROL)
    reply = llm.generate(ASK, **constraint)
    assert (reply.reasoning, reply.text) == (None, text)
    header = llm.tokenize(FINAL_HEADER, add_special_tokens=False)
    assert reply.stats.prompt_tokens == len(llm.prompt_ids(ASK) + header)


def test_tools_on_which_the_template_would_fail_are_shown(saying, template):
    llm = saying(REPLY, template=template, control=CONTROL)
    parameters = {"properties": {"a": {"enum": [1, 2], "default": 1}}}
    reply = llm.generate(ASK, tools=[{"name": "f", "parameters": parameters}], temperature=0)
    assert reply.text == "Yes END"
    assert parameters["properties"]["a"]["default"] == 1
