"""`/v1/messages`, through Anthropic's client."""

import anthropic
import pydantic
import pytest
from anthropic.types import Message

USER = {"role": "user", "content": "a"}
PROMPT = {"model": "any", "messages": [USER]}
ASK = PROMPT | {"max_tokens": 200, "extra_body": {"temperature": 0}}
TOOLS = [{"name": "f", "description": "Does.", "input_schema": {"type": "object"}}]
THINKING = {"type": "enabled", "budget_tokens": 100}


def both_ways(client, **fields):
    """The message that a stream adds up to, which must equal the whole one."""
    whole = Message.model_validate(client.messages.create(**ASK | fields).to_dict())
    with client.messages.stream(**ASK | fields) as stream:
        final = stream.get_final_message()
    same = {"include": {"content", "stop_reason", "stop_sequence"}, "exclude_none": True}
    assert final.model_dump(**same) == whole.model_dump(**same)
    assert final.usage.output_tokens == whole.usage.output_tokens
    return final


def test_the_text_and_counts_are_those_of_a_chat_completion(serve, smollm):
    served = serve(smollm)
    system, chat = "Be brief. " * 9, [{"role": "user", "content": "Name a lime."}]
    expected = served.client.chat.completions.create(
        model="any", messages=[{"role": "system", "content": system}, *chat], seed=3, max_tokens=6
    )
    block = {"type": "text", "text": system, "cache_control": {"type": "ephemeral"}}
    message = both_ways(
        served.anthropic, system=[block], messages=chat, max_tokens=6, extra_body={"seed": 3}
    )
    assert message.content[0].text == expected.choices[0].message.content
    usage = message.usage
    assert usage.cache_read_input_tokens > 0
    assert usage.input_tokens + usage.cache_read_input_tokens == expected.usage.prompt_tokens


def test_thinking_and_calls_go_back_with_their_results(serve, caller, last_prompt):
    client = serve(caller).anthropic
    message = both_ways(client, tools=TOOLS, thinking=THINKING)
    thought, text, first, second = message.content
    assert (thought.thinking, text.text, message.stop_reason) == ("hm", "so", "tool_use")
    assert (first.input, second.input) == ({"a": 1}, {"a": 2})

    results = [
        {"type": "tool_result", "tool_use_id": first.id, "content": "one"},
        {
            "type": "tool_result",
            "tool_use_id": second.id,
            "is_error": True,
            "content": [{"type": "text", "text": "two"}],
        },
        {"type": "text", "text": "more"},
    ]
    chat = [USER, {"role": "assistant", "content": message.content}, USER | {"content": results}]
    usage = client.messages.create(**ASK | {"messages": chat}, tools=TOOLS).usage
    head, _, assistant, *rest = last_prompt().split("|")
    assert '"description": "Does."' in head and head.endswith("False ")
    assert assistant.startswith("assistant hm so") and assistant.count('"arguments": {"a"') == 2
    assert rest == [f"tool  one{first.id}", f"tool  Error: two{second.id}", "user  more:"]
    counted = client.messages.count_tokens(model="any", messages=chat, tools=TOOLS)
    assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens


def test_one_call_and_omitted_thinking(serve, caller):
    message = both_ways(
        serve(caller).anthropic,
        tools=TOOLS,
        tool_choice={"type": "auto", "disable_parallel_tool_use": True},
        thinking={"type": "adaptive", "display": "omitted"},
    )
    assert [block.type for block in message.content] == ["text", "tool_use"]


def test_schemas_and_choices_are_enforced(serve, saying):
    class Verdict(pydantic.BaseModel):
        ripe: bool

    client = serve(saying(["x", "</s>"])).anthropic
    assert isinstance(client.messages.parse(**ASK, output_format=Verdict).parsed_output, Verdict)
    tools = [{"name": "g", "input_schema": Verdict.model_json_schema()}]
    for choice in ({"type": "any"}, {"type": "tool", "name": "g"}):
        (call,) = both_ways(client, tools=tools, tool_choice=choice).content
        assert call.name == "g" and Verdict.model_validate(call.input)


def test_each_way_to_stop(serve, saying):
    def ending(client, **fields):
        message = both_ways(client, **fields)
        return message.content[0].text[:3], message.stop_reason, message.stop_sequence

    endless = serve(saying(["x", "y", "z"], context=64)).anthropic
    assert ending(endless, max_tokens=2) == ("xy", "max_tokens", None)
    assert ending(endless, stop_sequences=["q", "zx"]) == ("xy", "stop_sequence", "zx")
    assert ending(endless) == ("xyz", "model_context_window_exceeded", None)
    assert ending(serve(saying(["x", "</s>"])).anthropic) == ("x", "end_turn", None)


def test_a_last_message_of_the_assistants_is_continued(serve, saying, last_prompt):
    served = serve(saying(["▁lime", "</s>"]))
    chat = [USER, {"role": "assistant", "content": "Try a"}]
    assert both_ways(served.anthropic, messages=chat).content[0].text == " lime"
    assert last_prompt().endswith("assistant: Try a")
    vllm = {"continue_final_message": True, "add_generation_prompt": False}
    reply = served.client.chat.completions.create(model="any", messages=chat, extra_body=vllm)
    assert reply.choices[0].message.content == " lime"


def test_refusals_have_anthropics_shape_and_name_their_cause(serve, saying):
    client = serve(saying(["x"], context=64)).anthropic
    call = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
    for fields, named in [
        ({"messages": [USER | {"content": [{"type": "image", "source": {}}]}]}, "'image'"),
        ({"messages": [USER | {"content": [call]}]}, "tool_use block cannot be"),
        ({"messages": [USER | {"content": "q" * 99}]}, "prompt is too long"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools.0.type"),
        ({"tool_choice": {"type": "tool", "name": "g"}}, "no such tool"),
        ({"container": "a"}, "container"),
        ({"max_tokens": -2}, "max_tokens"),
    ]:
        with pytest.raises(anthropic.BadRequestError, match=named) as caught:
            client.messages.create(**ASK | fields, stream=True)
        assert (caught.value.body["type"], caught.value.type) == ("error", "invalid_request_error")


def test_a_failure_in_mid_stream_reaches_the_client(serve, saying):
    served = serve(saying(["x"], context=1 << 20))
    with pytest.raises(anthropic.APIStatusError, match="closed") as caught:
        for _ in served.anthropic.messages.create(**ASK | {"max_tokens": 1 << 19}, stream=True):
            served.llm.close()
    assert caught.value.body["error"]["type"] == "api_error"
