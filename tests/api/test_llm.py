"""The calls of `LLM`."""

import subprocess
import sys

import numpy as np
import pytest

import citric_rs
import scripted
from scripted import ID

STORY = "Once upon a time, there was"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def log_softmax(logits):
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def test_a_real_model_answers(smollm):
    reply = smollm.generate(QUESTION, temperature=0, max_tokens=20)
    assert "Paris" in reply.text
    assert reply.text == smollm.detokenize(reply.token_ids)
    assert reply.stats.prompt_tokens == len(smollm.prompt_ids(QUESTION))
    assert reply.stats.generated_tokens == len(reply.token_ids)


def test_stream_batch_and_generate_agree(smollm):
    params = {"max_tokens": 12, "seed": 7, "temperature": 1.0, "logprobs": 2, "stop": "."}
    prompts = [STORY, QUESTION, smollm.tokenize("1, 2, 3,")]
    for prompt, batched in zip(prompts, smollm.batch(prompts, **params), strict=True):
        alone = smollm.generate(prompt, **params)
        chunks = list(smollm.stream(prompt, **params))
        assert alone.text == batched.text == "".join(chunk.text for chunk in chunks)
        assert alone.token_ids == batched.token_ids == [t for c in chunks for t in c.token_ids]
        assert alone.logprobs == batched.logprobs == [p for c in chunks for p in c.logprobs]
        assert alone.finish_reason == batched.finish_reason == chunks[-1].finish_reason
        assert [chunk.stats is not None for chunk in chunks] == [False] * (len(chunks) - 1) + [True]


def test_logits_scores_and_logprobs_tell_one_story(smollm):
    prompt = smollm.tokenize(STORY)
    reply = smollm.generate(prompt, max_tokens=5, seed=1, logprobs=3)
    ids = prompt + reply.token_ids
    logits = smollm.logits(np.array(ids))
    assert (logits.shape, logits.dtype) == ((len(ids), smollm.info.vocab_size), np.float32)

    expected = log_softmax(logits.astype(np.float64))[:-1]
    chosen = expected[np.arange(len(ids) - 1), ids[1:]]
    np.testing.assert_allclose(smollm.score(ids), chosen, atol=1e-4)
    np.testing.assert_array_equal(smollm.score(STORY), smollm.score(prompt))
    for row, entry in zip(expected[len(prompt) - 1 :], reply.logprobs, strict=True):
        assert entry.logprob == pytest.approx(row[entry.token_id], abs=1e-4)
        assert [token for token, _ in entry.top] == list(np.argsort(-row)[:3])


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}])
def test_each_filter_can_narrow_sampling_to_the_best_token(smollm, narrowing):
    greedy = smollm.generate(STORY, max_tokens=8, temperature=0).token_ids
    wild = {"max_tokens": 8, "temperature": 3.0, "seed": 0}
    assert smollm.generate(STORY, **wild).token_ids != greedy
    assert smollm.generate(STORY, **wild, **narrowing).token_ids == greedy


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({}, "xxx"),
        ({"logit_bias": {ID["x"]: -100}}, "yyy"),
        ({"repetition_penalty": 4.0}, "xy"),
        ({"presence_penalty": 20.0}, "xyx"),
        ({"frequency_penalty": 8.0}, "xxy"),
    ],
)
def test_biases_and_penalties_reach_the_sampler(saying, params, expected):
    # The logit of x is 22.6, and the bias makes y the runner-up at 10.
    params = params | {"logit_bias": {ID["y"]: 10} | params.get("logit_bias", {})}
    reply = saying(["x"]).generate("a", max_tokens=len(expected), temperature=0, **params)
    assert reply.text == expected


def test_seeds_repeat_and_their_absence_does_not(smollm):
    def sample(seed):
        return smollm.generate(STORY, max_tokens=12, temperature=2.0, seed=seed).token_ids

    assert sample(7) == sample(7) != sample(0) == sample(0)
    assert sample(None) != sample(None)


def test_a_prompt_beyond_the_context_is_refused_with_both_numbers(saying):
    with pytest.raises(citric_rs.ContextOverflowError, match=r"65.*64"):
        saying(["x"], context=64).stream([ID["a"]] * 65)


def test_a_full_context_ends_the_reply(tmp_path):
    with citric_rs.load(scripted.write(tmp_path, ["x"]), context=64) as llm:
        reply = llm.generate([ID["a"]] * 60, max_tokens=20)
    assert (reply.text, reply.finish_reason) == ("xxxx", "length")


def test_no_tokens_can_be_asked_for(saying):
    reply = saying(["x"]).generate("a", max_tokens=0, logprobs=1)
    assert (reply.text, reply.token_ids, reply.logprobs) == ("", [], [])
    assert reply.finish_reason == "length"


def test_a_model_without_a_tokenizer_works_on_ids(saying):
    llm = saying(["x", "y", "</s>"], with_tokenizer=False)
    reply = llm.generate([1])
    assert (reply.token_ids, reply.text) == ([ID["x"], ID["y"]], "")
    for call in (lambda: llm.generate("a"), lambda: llm.generate([1], stop="x")):
        with pytest.raises(citric_rs.RequestError, match="needs a tokenizer"):
            call()


def test_a_gguf_file_brings_its_tokenizer(shared):
    folder = shared / "data" / "stories260k"
    with citric_rs.load(folder / "stories260k-f32.gguf", weights="f32") as llm:
        reply = llm.generate([1], temperature=0, max_tokens=200)
        assert reply.text == (folder / "greedy200.txt").read_text()
        assert llm.tokenize("Once upon a time") == [1, *reply.token_ids[:4]]


def test_info_reads_as_fields_or_as_a_mapping(smollm):
    info = smollm.info
    assert (info.architecture, info.vocab_size, info.context) == ("llama", 49152, 8192)
    assert dict(info)["bits_per_weight"] == info.bits_per_weight == 4.5


def test_citric_threads_is_the_default_for_threads(tmp_path, monkeypatch):
    folder = scripted.write(tmp_path, ["x"])
    monkeypatch.setenv("CITRIC_THREADS", "3")
    with citric_rs.load(folder) as default, citric_rs.load(folder, threads=1) as chosen:
        assert (default.info.threads, chosen.info.threads) == (3, 1)
    monkeypatch.setenv("CITRIC_THREADS", "many")
    with pytest.raises(citric_rs.RequestError, match="CITRIC_THREADS"):
        citric_rs.load(folder)


def test_a_stream_keeps_its_model_alive(tmp_path):
    chunks = citric_rs.load(scripted.write(tmp_path, ["x"])).stream("a", max_tokens=500)
    assert "".join(chunk.text for chunk in chunks) == "x" * 500


def test_the_library_is_silent_and_imports_only_what_it_uses(tmp_path):
    script = (
        "import sys, citric_rs\n"
        "assert citric_rs.load(sys.argv[1]).generate('a', max_tokens=1).text == 'x'\n"
        "heavy = {'numpy', 'jinja2', 'huggingface_hub', 'tqdm', 'asyncio', 'torch'}\n"
        "assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()"
    )
    command = [sys.executable, "-c", script, scripted.write(tmp_path, ["x"])]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_each_prompt_of_a_batch_may_have_parameters_of_its_own(saying):
    llm = saying(["a", "b", "c", "d"])
    each = [{}, {"max_tokens": 1}, {"stop": "b"}]
    replies = llm.batch(iter("xyz"), each, max_tokens=3, temperature=0)
    assert [reply.text for reply in replies] == ["abc", "a", "a"]


@pytest.mark.parametrize(
    ("each", "cause"),
    [
        ({"seed": 1}, "each must be a list"),
        ([{}], "1 items for 2 prompts"),
        ([{}, None], r"each\[1\] must be a dict"),
        ([{}, {"sede": 1}], "prompt at index 1: unknown parameter 'sede'"),
    ],
)
def test_bad_parameters_for_each_are_refused(saying, each, cause):
    with pytest.raises(citric_rs.RequestError, match=cause):
        saying(["a"]).batch(["x", "y"], each=each)


def test_reprs_show_what_matters(saying):
    llm = saying(["a"])
    reply = llm.generate("x", max_tokens=100, temperature=0)
    ids = f"{reply.token_ids[0]}, " * 6
    assert repr(reply) == (
        f"Completion(text='{'a' * 100}', token_ids=[{ids}...], finish_reason='length')"
    )
    first, last = llm.stream("x", max_tokens=1, temperature=0)
    assert repr(first) == f"Chunk(text='a', token_ids={first.token_ids})"
    assert repr(last) == "Chunk(text='', finish_reason='length')"
    assert repr(citric_rs.Logprob(1, -1 / 3, [(2, -0.25)])) == (
        "Logprob(token_id=1, logprob=-0.3333, top=[(2, -0.25)])"
    )
    assert repr(reply.stats).startswith("Stats(prompt_tokens=3, cached_tokens=0, ")
    assert repr(llm).startswith("<LLM '") and "llama" in repr(llm) and "context 4,096" in repr(llm)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_batch_counts_its_replies_on_a_terminal_only(saying, capsys, monkeypatch, is_terminal):
    llm = saying(["a", "b", "c"])
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    replies = llm.batch(["x", "y"], [{}, {"stop": "b"}], True, max_tokens=3, temperature=0)
    assert [reply.text for reply in replies] == ["abc", "a"]
    printed = capsys.readouterr().err
    assert "2/2" in printed if is_terminal else printed == ""
