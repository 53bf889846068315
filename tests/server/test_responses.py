"""`/v1/responses`, through OpenAI's client."""

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

ASK = {"model": "any", "input": "a", "temperature": 0}
TOOLS = [{"type": "function", "name": "f", "description": "Does.", "parameters": {}}]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def without_ids(response):
    return [item.model_dump(exclude={"id"}, exclude_none=True) for item in response.output]


def streamed(client, **fields):
    """The events, each checked against the client's own types."""
    return [
        EVENT.validate_python(it.to_dict()) for it in client.responses.create(**fields, stream=True)
    ]


def test_the_text_is_that_of_a_chat_completion(serve, smollm):
    client = serve(smollm).client
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a lime."}]
    expected = client.chat.completions.create(model="any", messages=chat, seed=3, max_tokens=6)
    fields = {"model": "any", "instructions": "Be brief.", "input": "Name a lime."}
    fields |= {"max_output_tokens": 6, "extra_body": {"seed": 3}}
    whole = client.responses.create(**fields)
    assert whole.output_text == expected.choices[0].message.content
    assert whole.usage.input_tokens == expected.usage.prompt_tokens
    deltas = [it.delta for it in streamed(client, **fields) if it.type.endswith("text.delta")]
    assert len(deltas) > 1 and "".join(deltas) == whole.output_text


def test_a_stream_has_every_event_in_order_and_ends_with_the_whole(serve, caller):
    client = serve(caller).client
    whole = Response.model_validate(client.responses.create(**ASK, tools=TOOLS).to_dict())
    thought, message, first, second = whole.output
    assert (thought.content[0].text, message.content[0].text) == ("hm", "so")
    assert [(it.name, it.arguments) for it in (first, second)] == [
        ("f", '{"a": 1}'),
        ("f", '{"a": 2}'),
    ]
    assert (whole.status, whole.usage.output_tokens_details.reasoning_tokens) == ("completed", 2)

    def text(name):
        inner = [f"{name}.delta", f"{name}.delta", f"{name}.done"]
        return item("content_part.added", *inner, "content_part.done")

    def item(*names):
        return ["output_item.added", *names, "output_item.done"]

    call = item("function_call_arguments.delta", "function_call_arguments.done")
    events = streamed(client, **ASK, tools=TOOLS)
    assert [it.type.removeprefix("response.") for it in events] == [
        *("created", "in_progress", *text("reasoning_text"), *text("output_text")),
        *(*call, *call, "completed"),
    ]
    assert [it.sequence_number for it in events] == list(range(len(events)))
    assert without_ids(events[-1].response) == without_ids(whole)
    assert [it.item for it in events if it.type.endswith("item.done")] == events[-1].response.output
    with client.responses.stream(**ASK, tools=TOOLS) as stream:
        assert stream.get_final_response().output_text == "so"


@pytest.mark.parametrize("summary", [None, "auto"])
def test_output_goes_back_as_input(summary, serve, caller, last_prompt):
    client = serve(caller).client
    fields = ASK | {"tools": TOOLS, "reasoning": {"effort": "low", "summary": summary}}
    output = streamed(client, **fields)[-1].response.output
    assert [it.text for it in output[0].summary] == (["hm"] if summary else [])
    calls = output[2:]
    results = [
        {"type": "function_call_output", "call_id": calls[0].call_id, "output": "one"},
        {
            "type": "function_call_output",
            "call_id": calls[1].call_id,
            "output": [{"type": "input_text", "text": "two"}],
        },
    ]
    client.responses.create(
        **fields | {"input": [{"role": "user", "content": "a"}, *output, *results]}
    )
    head, user, assistant, *tools = last_prompt().split("|")
    assert '"description": "Does."' in head and head.endswith("True low") and user == "user  a"
    assert assistant.startswith("assistant hm so") and assistant.count('"arguments": {"a"') == 2
    assert tools == [f"tool  one{calls[0].call_id}", f"tool  two{calls[1].call_id}:"]


def test_schemas_and_choices_are_enforced(serve, saying):
    class Verdict(pydantic.BaseModel):
        ripe: bool

    client = serve(saying(["x", "</s>"])).client
    assert isinstance(client.responses.parse(**ASK, text_format=Verdict).output_parsed, Verdict)
    tools = [*TOOLS, {"type": "function", "name": "g", "parameters": Verdict.model_json_schema()}]
    named = {"type": "function", "name": "g"}
    for choice in (named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
        (call,) = client.responses.create(**ASK, tools=tools, tool_choice=choice).output
        assert call.name == "g" and Verdict.model_validate_json(call.arguments)


def test_a_cut_reply_is_incomplete(serve, saying):
    client = serve(saying(["x"])).client
    last = streamed(client, **ASK, max_output_tokens=3)[-1]
    assert (last.type, last.response.output_text) == ("response.incomplete", "xxx")
    assert last.response.incomplete_details.reason == "max_output_tokens"
    assert last.response.output[0].status == "incomplete"


def test_refusals_name_their_cause(serve, saying):
    client = serve(saying(["x"], context=64)).client
    image = {"type": "input_image", "image_url": "data:,"}
    for fields, named in [
        ({"previous_response_id": "resp_1"}, "send the whole conversation"),
        ({"background": True}, "stores nothing"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [image]}]}, "content.0.type"),
        ({"input": []}, "input"),
        ({"input": "q" * 99}, "prompt is too long"),
        ({"tools": [{"type": "web_search"}]}, "tools.0.type"),
        ({"truncation": "auto"}, "truncation"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"max_tool_calls": 1}, "max_tool_calls"),
        ({"temperature": -1}, "temperature"),
    ]:
        with pytest.raises(openai.BadRequestError, match=named):
            client.responses.create(**ASK | fields, stream=True)


def test_a_failure_in_mid_stream_reaches_the_client(serve, saying):
    served = serve(saying(["x"], context=1 << 20))
    with pytest.raises(openai.APIError, match="closed"):
        for _ in served.client.responses.create(**ASK, stream=True):
            served.llm.close()
