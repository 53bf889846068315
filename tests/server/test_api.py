"""The API, through the official client."""

import json
from concurrent.futures import ThreadPoolExecutor

import lm_eval
import numpy as np
import openai
import pydantic
import pytest
from lm_eval.api.registry import get_model

from citric_rs.evaluate import harness, tasks

ASK = {"model": "any", "messages": [{"role": "user", "content": "Name a lime."}]}


def test_a_stream_joins_to_the_whole_and_ends_with_usage(serve, smollm):
    chat = serve(smollm).client.chat.completions
    parts = [{"type": "text", "text": "Name a"}, {"type": "text", "text": "lime."}]
    joined = [{"role": "user", "content": "Name a\nlime."}]
    options = {"seed": -3, "n": 2, "max_tokens": 12}
    whole = chat.create(model="any", messages=joined, **options)
    events = list(
        chat.create(
            model="any",
            messages=[{"role": "user", "content": parts}],
            **options,
            stream=True,
            stream_options={"include_usage": True},
        )
    )
    for choice in whole.choices:
        deltas = [it.choices[0] for it in events[:-1] if it.choices[0].index == choice.index]
        assert (
            deltas[0].delta.role == "assistant" and deltas[-1].finish_reason == choice.finish_reason
        )
        assert "".join(it.delta.content or "" for it in deltas) == choice.message.content
    assert whole.choices[0].message.content != whole.choices[1].message.content
    assert events[-1].choices == [] and events[-1].usage.total_tokens == whole.usage.total_tokens
    assert whole.usage.prompt_tokens == len(smollm.prompt_ids(joined))
    assert events[-1].usage.prompt_tokens_details.cached_tokens == 32


def test_defaults_are_openais_and_clients_get_what_they_would_alone(serve, smollm):
    chat = serve(smollm).client.chat.completions
    with ThreadPoolExecutor(8) as pool:
        replies = list(
            pool.map(lambda seed: chat.create(**ASK, seed=seed, max_tokens=16), range(8))
        )
    for seed, reply in enumerate(replies):
        alone = smollm.generate(ASK["messages"], seed=seed, max_tokens=16, temperature=1, top_k=0)
        assert reply.choices[0].message.content == alone.text


def test_length_and_stop(serve, saying):
    client = serve(saying(["x", "y", "z"], context=300)).client
    endless = client.chat.completions.create(**ASK, user="me", stop=None)
    assert (endless.usage.total_tokens, endless.choices[0].finish_reason) == (300, "length")
    three = client.chat.completions.create(**ASK, max_completion_tokens=3).choices[0]
    assert (three.message.content, three.finish_reason) == ("xyz", "length")
    stopped = client.completions.create(model="any", prompt=["a", "x"], stop="z")
    assert [(it.index, it.text, it.finish_reason) for it in stopped.choices] == [
        (0, "xy", "stop"),
        (1, "y", "stop"),
    ]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_every_token_of_the_prompt_even_when_cached(max_tokens, serve, smollm):
    client, prompt = serve(smollm).client, "A lemon 🍋 is sour, and a lime is too. " * 4
    ids = smollm.tokenize(prompt)
    for given in (prompt, prompt, ids):
        choice = client.completions.create(
            model="any", prompt=given, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0
        ).choices[0]
        found = choice.logprobs
        assert choice.text.startswith(prompt) and "".join(found.tokens) == choice.text
        assert len(found.tokens) == len(found.token_logprobs) == len(ids) + max_tokens
        assert found.token_logprobs[0] is None and found.top_logprobs[0] is None
        assert all(
            choice.text.startswith(token, at)
            for token, at in zip(found.tokens, found.text_offset, strict=True)
        )
        np.testing.assert_array_equal(found.token_logprobs[1 : len(ids)], smollm.score(ids))


def test_an_added_bos_has_an_entry_but_no_text(serve, saying):
    choice = (
        serve(saying(["▁lime"]))
        .client.completions.create(model="any", prompt="a", echo=True, logprobs=0, max_tokens=1)
        .choices[0]
    )
    assert (choice.text, choice.logprobs.tokens, choice.logprobs.text_offset) == (
        "a lime",
        ["", "a", " lime"],
        [0, 0, 1],
    )


@pytest.mark.parametrize(("prompt", "reply"), [("a", ["x"]), ("ax", [])])
def test_an_echo_ends_with_an_entry_for_the_stop_token(prompt, reply, serve, saying):
    """lm-eval drops the last entry, whatever the model said."""
    llm = saying(["x", "</s>"])
    ask = {"model": "any", "prompt": prompt, "logprobs": 1, "max_tokens": 2, "temperature": 0}
    create = serve(llm).client.completions.create
    choice = create(**ask, echo=True).choices[0]
    found = choice.logprobs
    assert (choice.text, choice.finish_reason) == ("ax", "stop")
    assert (found.tokens, found.text_offset) == (["", "a", "x", ""], [0, 0, 1, 2])
    ids = llm.prompt_ids(prompt)
    ids += llm.generate(ids, max_tokens=2, temperature=0, ignore_eos=True).token_ids
    assert found.token_logprobs[1:] == pytest.approx(llm.score(ids[: len(found.tokens)]))

    pieces = [it.choices[0].logprobs for it in create(**ask, echo=True, stream=True)]
    assert [each for it in pieces for each in it.token_logprobs] == found.token_logprobs
    assert create(**ask).choices[0].logprobs.tokens == reply


def test_chat_logprobs_have_bytes_and_alternatives(serve, smollm):
    choice = (
        serve(smollm)
        .client.chat.completions.create(
            **ASK, max_tokens=4, temperature=0, logprobs=True, top_logprobs=3
        )
        .choices[0]
    )
    entries = choice.logprobs.content
    assert b"".join(bytes(it.bytes) for it in entries).decode() == choice.message.content
    assert all(
        len(it.top_logprobs) == 3 and it.top_logprobs[0].logprob == it.logprob for it in entries
    )


def test_two_calls_in_one_stream_and_their_answers(serve, saying, shared):
    calls = [
        f'<tool_call>\n{{"name": "f", "arguments": {{"x": {x}}}}}\n</tool_call>' for x in (1, 2)
    ]
    template = (shared / "data" / "chat-templates" / "qwen3.jinja").read_text()
    chat = serve(
        saying(["<think>hm</think>", calls[0], "\n\t", calls[1], "</s>"], template=template)
    ).client.chat.completions
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    choices = [event.choices[0] for event in chat.create(**ASK, tools=tools, stream=True)]
    deltas = [call for it in choices for call in it.delta.tool_calls or ()]
    assert [(it.index, json.loads(it.function.arguments)) for it in deltas] == [
        (0, {"x": 1}),
        (1, {"x": 2}),
    ]
    assert deltas[0].id != deltas[1].id and choices[-1].finish_reason == "tool_calls"

    message = chat.create(**ASK, tools=tools, parallel_tool_calls=False).choices[0].message
    assert (message.content, message.reasoning_content, len(message.tool_calls)) == (None, "hm", 1)
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "3"}
    assert (
        chat.create(model="any", messages=[*ASK["messages"], message, result], tools=tools)
        .choices[0]
        .message.tool_calls
    )


def test_response_formats(serve, smollm, saying):
    class Fruit(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=12)
        sour: bool

    assert (
        serve(smollm)
        .client.chat.completions.parse(**ASK, response_format=Fruit)
        .choices[0]
        .message.parsed
    )
    llm = saying(["▁"])
    bias = {str(llm.tokenize("}", False)[-1]): 5}
    reply = serve(llm).client.chat.completions.create(
        **ASK, response_format={"type": "json_object"}, logit_bias=bias, temperature=0
    )
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("{}", "stop")


def test_errors_come_in_openais_shape_before_any_stream(serve, saying):
    served = serve(saying(["x"], context=64))
    with pytest.raises(openai.BadRequestError, match=r"65 tokens.*64") as caught:
        served.client.completions.create(model="any", prompt=[5] * 65, stream=True)
    assert caught.value.code == "context_length_exceeded"
    unsupported = {
        "type": "json_schema",
        "json_schema": {"name": "a", "schema": {"type": "array", "uniqueItems": True}},
    }
    for changes, named in [
        ({"temperature": -1}, "temperature"),
        ({"n": "2"}, "n:"),
        ({"audio": {}}, "audio"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "not text"),
        ({"logit_bias": {"a": 1}}, "token ids"),
        ({"response_format": unsupported}, "uniqueItems"),
    ]:
        response = served.http.post("/v1/chat/completions", json=ASK | changes | {"stream": True})
        assert response.status_code == 400 and named in response.json()["error"]["message"]
    for response, status in [
        (served.http.post("/v1/completions", content=b"{\xff"), 400),
        (served.http.post("/v1/completions", json={"prompt": []}), 400),
        (served.http.get("/v1/completions"), 405),
        (served.http.get("/v1/images"), 404),
    ]:
        assert response.status_code == status
        assert response.json()["error"].keys() == {"message", "type", "param", "code"}


def test_a_failure_in_mid_stream_reaches_the_client(serve, saying):
    served = serve(saying(["x"], context=1 << 20))
    with pytest.raises(openai.APIError, match="closed"):
        for _ in served.client.chat.completions.create(**ASK, stream=True):
            served.llm.close()


def test_models_health_and_metrics(serve, saying):
    served = serve(saying(["x"]))
    assert [it.id for it in served.client.models.list()] == [
        served.client.models.retrieve("tiny").id
    ]
    assert served.http.get("/health").json() == {"status": "ok"}
    served.client.chat.completions.create(**ASK, max_tokens=7)
    lines = served.http.get("/metrics").text.splitlines()
    assert {
        "citric_generated_tokens_total 7.0",
        "citric_first_token_seconds_count 1.0",
        "citric_requests_running 0.0",
    } <= set(lines)


def test_the_default_request_gets_the_sketch_and_metrics_count_its_rows(serve, smollm):
    served = serve(smollm)
    served.client.chat.completions.create(**ASK, max_tokens=5, seed=0)
    lines = served.http.get("/metrics").text.splitlines()
    counts = dict(line.split() for line in lines if line.startswith(("citric_re", "citric_fall")))
    assert (
        float(counts["citric_refined_rows_total"]) > float(counts["citric_rescored_rows_total"]) > 0
    )
    assert counts["citric_fallback_positions_total"] == "0.0"


def test_lm_eval_scores_a_task_through_the_server(serve, smollm, smollm_135m, shared):
    def likelihoods(model):
        report = lm_eval.evaluate(
            model, tasks.load(["piqa"], shared / "data"), limit=4, bootstrap_iters=0
        )
        return [it[0] for row in report["samples"]["piqa"] for it in row["filtered_resps"]]

    remote = get_model("local-completions")(
        base_url=f"{serve(smollm).url}/v1/completions", model=str(smollm_135m), batch_size=2
    )
    np.testing.assert_allclose(
        likelihoods(remote),
        likelihoods(harness.CitricLM(str(smollm_135m), weights="auto")),
        rtol=1e-5,
    )
