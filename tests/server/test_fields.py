"""Fields that real clients send, and replies that they send back."""

import json

import openai
import pytest

import citric_rs
import scripted

ASK = {"messages": [{"role": "user", "content": "a"}]}
HOT = ASK | {"temperature": 30, "max_tokens": 20, "ignore_eos": True, "seed": 1}
CALL = '<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>'
# It shows all that it is given, and its comment makes it Qwen's kind.
SHOWING = (
    "{# <tool_call> #}{{ tools | tojson }}{{ verbosity }}{% for m in messages %}{{ m.role }}:"
    "{{ m.reasoning_content }}{{ m.content }}{{ m.tool_call_id }}"
    "{% for c in m.tool_calls or [] %}{{ c | tojson }}{% endfor %}{% endfor %}{# </think> #}"
)


def function(name):
    return {"name": name, "parameters": {"type": "object", "properties": {"x": {"const": 1}}}}


def tool(name):
    return {"type": "function", "function": function(name)}


def ask(served, body):
    response = served.http.post("/v1/chat/completions", json=body)
    assert response.status_code == 200, response.text
    return response.json()


def text(served, body):
    return ask(served, body)["choices"][0]["message"]["content"]


def prompts_of(llm, monkeypatch):
    """A list that gets the text of each prompt that the model reads."""
    prompts, submit = [], llm.submit

    def record(*arguments, **named):
        reply = submit(*arguments, **named)
        prompts.append(llm.detokenize(reply.prompt_ids, False))
        return reply

    monkeypatch.setattr(llm, "submit", record)
    return prompts


def test_a_seed_of_minus_one_is_random(serve, saying):
    served = serve(saying(["x"]))
    assert len({text(served, HOT | {"seed": -1}) for _ in range(4)}) == 4
    assert len({text(served, HOT | {"seed": -2}) for _ in range(2)}) == 1


@pytest.mark.parametrize(
    ("fields", "meaning"),
    [
        ({"top_p": 0}, {"temperature": 0}),
        ({"top_k": -1}, {"top_k": 0}),
        ({"max_tokens": -1}, {"max_tokens": None}),
        ({"repeat_penalty": 50, "temperature": 1}, {"repetition_penalty": 50, "temperature": 1}),
        ({"cache_prompt": True}, {}),
    ],
)
def test_other_engines_fields_have_their_usual_meanings(fields, meaning, serve, saying):
    served = serve(saying(["x"], context=128))
    assert text(served, HOT | fields) == text(served, HOT | meaning)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"mirostat": 2}, "mirostat"),
        ({"top_k": -2}, "top_k"),
        ({"top_k": -2, "top_p": 0}, "top_k"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"verbosity": "loud"}, "verbosity"),
        ({"repeat_penalty": 2, "repetition_penalty": 3}, "only one"),
        ({"functions": [function("f")], "tools": [tool("f")]}, "neither tools"),
        ({"stop": ["a" * 5000]}, "limit"),
        ({"tools": [tool(f"f{it}") for it in range(1025)]}, "limit"),
    ],
)
def test_what_would_not_be_honoured_is_refused(fields, named, serve, saying):
    response = serve(saying(["x"])).http.post("/v1/chat/completions", json=HOT | fields)
    assert response.status_code == 400 and named in response.json()["error"]["message"]


def test_verbosity_reaches_the_template(serve, saying, monkeypatch):
    llm = saying(["x"], template=SHOWING)
    prompts = prompts_of(llm, monkeypatch)
    ask(serve(llm), HOT | {"verbosity": "low"})
    assert "lowuser:a" in prompts[0]


def test_continuous_usage_counts_with_each_event(serve, saying):
    events = serve(saying(["x", "y", "z"])).client.chat.completions.create(
        model="any",
        **ASK,
        max_tokens=3,
        stream=True,
        stream_options={"continuous_usage_stats": True},
    )
    assert [it.usage.completion_tokens for it in events] == [1, 2, 3, 3]


def test_allowed_tools_narrow_the_choice(serve, saying):
    served = serve(saying([CALL, "</s>"], template=SHOWING))

    def choosing(name):
        allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": name}}]}
        choice = {"type": "allowed_tools", "allowed_tools": allowed}
        tools = {"tools": [tool("f"), tool("g")], "parallel_tool_calls": False}
        return ASK | tools | {"tool_choice": choice, "temperature": 0}

    [call] = ask(served, choosing("g"))["choices"][0]["message"]["tool_calls"]
    assert call["function"]["name"] == "g"
    refusal = served.http.post("/v1/chat/completions", json=choosing("h")).json()
    assert "no such tool" in refusal["error"]["message"]


def test_functions_are_called_and_answered_in_the_older_shape(serve, saying, monkeypatch):
    llm = saying([CALL, "</s>"], template=SHOWING)
    served, prompts = serve(llm), prompts_of(llm, monkeypatch)
    body = ASK | {"functions": [function("f")], "temperature": 0}
    choice = ask(served, body)["choices"][0]
    assert choice["finish_reason"] == "function_call"
    assert choice["message"]["function_call"] == {"name": "f", "arguments": '{"x": 1}'}
    result = {"role": "function", "name": "f", "content": "ripe"}
    ask(served, body | {"messages": [*ASK["messages"], choice["message"], result]})
    assert '"arguments": {"x": 1}' in prompts[1] and "tool:ripe" in prompts[1]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("reply", "shown"),
    [
        (["<think>hm</think>", "Well.", CALL], ["hmWell.", '"arguments": {"x": 1}', "call_"]),
        ([CALL], ['assistant:{"id": "call_']),
        (["<think>hm</think>"], ["assistant:hmuser:"]),
    ],
)
def test_a_reply_that_is_sent_back_reaches_the_template_whole(
    reply, shown, stream, serve, saying, monkeypatch
):
    llm = saying([*reply, "</s>"], template=SHOWING)
    chat, prompts = serve(llm).client.chat.completions, prompts_of(llm, monkeypatch)
    options = {"model": "any", "tools": [tool("f")], "temperature": 0}
    if stream:
        with chat.stream(**ASK, **options) as events:
            message = events.get_final_completion().choices[0].message
    else:
        message = chat.create(**ASK, **options).choices[0].message
    chat.create(messages=[*ASK["messages"], message.model_dump(), *ASK["messages"]], **options)
    assert all(it in prompts[1] for it in shown), prompts[1]


def test_an_assistants_null_content_is_empty(serve, saying):
    served = serve(saying(["x"]))
    null, empty = (
        ask(served, HOT | {"messages": [{"role": "assistant", "content": it}]}) for it in (None, "")
    )
    assert null["choices"] == empty["choices"]


def test_an_overflow_has_the_words_that_client_libraries_look_for(serve, saying):
    client = serve(saying(["x"], context=64)).client
    for prompt in ([5] * 65, "ab" * 100, "ab" * 100_000):
        with pytest.raises(openai.BadRequestError, match="prompt is too long") as caught:
            client.completions.create(model="any", prompt=prompt)
        assert caught.value.code == "context_length_exceeded"


def test_recommended_sampling_fills_what_a_request_leaves_out(serve, tmp_path):
    folder = scripted.write(tmp_path, ["x"])
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 30, "top_k": 5}))
    body = HOT | {"temperature": None}
    with citric_rs.load(folder, threads=1) as llm:

        def alone(**sampling):
            options = {"max_tokens": 20, "ignore_eos": True, "seed": 1}
            return llm.generate(ASK["messages"], **options, **sampling).text

        served = serve(llm)
        assert text(served, body) == alone(temperature=30, top_k=5) != "x" * 20
        assert text(served, body | {"top_k": 0}) == alone(temperature=30, top_k=0)
        assert text(serve(llm, recommended_sampling=False), body) == "x" * 20


def test_choices_share_one_scoring_of_their_prompt(serve, saying):
    served = serve(saying(["x"]))
    body = {"prompt": [5] * 4000, "echo": True, "logprobs": 0, "max_tokens": 0}

    def steps_for(n):
        before = served.llm.engine.usage()["steps"]
        choices = served.http.post("/v1/completions", json=body | {"n": n}).json()["choices"]
        assert [it["logprobs"] for it in choices] == [choices[0]["logprobs"]] * n
        return served.llm.engine.usage()["steps"] - before

    assert 0 < steps_for(8) < 2 * steps_for(1)
