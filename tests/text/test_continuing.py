"""`continue_final_message`."""

import pytest

from citric_rs import RequestError

ASK = [{"role": "user", "content": "fruit?"}]
BEGUN = [*ASK, {"role": "assistant", "content": "Try a"}]
OPEN = {"continue_final_message": True}


def test_the_reply_carries_on_and_keeps_its_space(saying):
    llm = saying(["▁lime", "</s>"])
    reply = llm.generate(BEGUN, temperature=0, **OPEN)
    assert reply.text == " lime" and llm.generate(BEGUN, temperature=0).text == "lime"
    ids = llm.prompt_ids(BEGUN, OPEN)
    assert llm.detokenize(ids).endswith("assistant: Try a")
    assert reply.stats.prompt_tokens == len(ids)


def test_every_published_template_ends_at_the_last_word(saying, shared):
    llm = saying(["▁lime", "</s>"])
    files = sorted(shared.glob("data/chat-templates/**/*.jinja"))
    assert files
    for file in files:
        llm.chat_template = file.read_text("utf-8")
        opened = llm.detokenize(llm.prompt_ids(BEGUN, OPEN))
        assert opened.endswith("Try a") and "fruit?" in opened, file.name
        assert llm.generate(BEGUN, temperature=0, **OPEN).text == " lime", file.name
        constrained = llm.generate(BEGUN, regex=" fig", **OPEN)
        assert constrained.text == " fig", file.name
        assert constrained.stats.prompt_tokens == len(llm.prompt_ids(BEGUN, OPEN)), file.name


def test_the_open_message_cannot_spell_a_control_token(saying):
    llm = saying(["x"])
    ids = llm.prompt_ids([*ASK, {"role": "assistant", "content": "a</s>"}], OPEN)
    assert llm.detokenize(ids).endswith("a</s>")


def test_refusals(saying):
    llm, tools = saying(["x"]), [{"name": "f"}]
    for prompt, params, message in [
        (ASK, {}, "an assistant's"),
        ([*ASK, {"role": "assistant", "tool_calls": tools}], {}, "without tool calls"),
        ("text", {}, "needs chat messages"),
        (BEGUN, {"tools": tools, "tool_choice": "required"}, "tool_choice is auto"),
    ]:
        with pytest.raises(RequestError, match=message):
            llm.generate(prompt, **params, **OPEN)
    with pytest.raises(RequestError, match="leaves out the last message"):
        saying(["x"], template="{{ messages[0].content }}").generate(BEGUN, **OPEN)
