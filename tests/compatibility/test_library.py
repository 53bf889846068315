"""A program written for 0.1.0's Python API."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from importlib import metadata

import numpy as np
import pydantic
import pytest

import citric_rs
from citric_rs import (
    LLM,
    Chunk,
    CitricError,
    Completion,
    ContextOverflowError,
    Info,
    Logprob,
    ModelError,
    RequestError,
    Stats,
    ToolCall,
    load,
)
from citric_rs.quantize import convert
from scripted import BOS, ID

CHAT = [{"role": "user", "content": "a"}]
XYZ = [ID[token] for token in "xyz"]


@pytest.fixture(scope="module")
def llm(xyz):
    with load(xyz, threads=1) as llm:
        yield llm


def test_load_options(xyz, files):
    options = {"weights": "q8", "head": "exact", "kv": "f16", "kv_budget": 1 << 22}
    options |= {"prefix_cache": False, "threads": 1, "context": 99, "revision": None}
    with load(model=str(xyz), chat_template="{{ fruit }}", **options) as llm:
        assert isinstance(llm, LLM) and isinstance(info := llm.info, Info)
        assert (info.architecture, info.vocab_size, info.context) == ("llama", len(ID), 99)
        assert (info.head, info.kv, info.kv_budget, info.threads) == ("exact", "f16", 1 << 22, 1)
        assert info.parameters > info.matrix_weights == 7 * 32 * 32
        assert info.bits_per_weight and info.bytes_per_token and info.weight_bytes
        assert info.isa and info.head_reason and json.dumps(dict(info))
        assert llm.prompt_ids(prompt=CHAT, template_args={"fruit": "lime"}) == [BOS, ID["▁lime"]]
    for weights, bits in {"auto": 4.5, "q4": 4.5, "q8": 8.5, "f32": 32}.items():
        with load(files / "float", weights=weights, head="auto", kv="auto") as llm:
            assert llm.info.bits_per_weight == pytest.approx(bits, abs=0.1)
    with load(files / "float", head="sketch", sketch_candidates=64, kv="int8") as llm:
        assert (llm.info.head, llm.info.kv) == ("sketch", "int8")
    with load(files / "float", checkpoint=files / "qtea.pt") as llm:
        assert llm.info.bits_per_weight != pytest.approx(4.5, abs=0.1)
    for name in ("llama-bpe", "qwen2", "smollm", "tekken", "gpt-2"):
        with load(files / "model.gguf", pre_tokenizer=name) as llm:
            is_joined = name in ("llama-bpe", "gpt-2")
            assert len(llm.tokenize("12", False)) == (1 if is_joined else 2)


def test_aliases_find_citrics_folders(xyz, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = {"gemma3t": "gemma-3-1b-it-ternary", "gemma": "gemma-3-1b-it"}
    folders |= {"gemma4": "gemma-4-E4B-it", "bitnet": "bitnet-large"}
    for alias, folder in folders.items():
        shutil.copytree(xyz, tmp_path / "models" / folder)
        with load(alias) as llm:
            assert llm.generate("a").text == "xyz"


def test_variables_and_hub_names(files, tmp_path):
    commit, repo = "c" * 40, tmp_path / "hf" / "hub" / "models--owner--repo"
    shutil.copytree(files / "float", repo / "snapshots" / commit)
    shutil.copy(files / "model.gguf", repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)
    program = f"""if True:
        from citric_rs import load
        load("owner/repo:model.gguf", pre_tokenizer="gpt-2", weights="f32")
        info = load("owner/repo", revision="{commit}").info
        print(info.threads, info.isa)"""
    variables = {
        "HF_HOME": tmp_path / "hf",
        "HF_HUB_OFFLINE": "1",
        "CITRIC_CACHE": tmp_path / "own",
    }
    variables |= {"CITRIC_THREADS": "1", "CITRIC_ISA": "scalar"}
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    said = subprocess.check_output([sys.executable, "-c", program], env=inherited | variables)
    assert said.split() == [b"1", b"scalar"] and any((tmp_path / "own").iterdir())


def test_calls(llm):
    reply = llm.generate(prompt=CHAT, logprobs=2)
    assert isinstance(reply, Completion) and isinstance(stats := reply.stats, Stats)
    assert (reply.text, reply.token_ids, reply.finish_reason) == ("xyz", XYZ, "stop")
    assert (reply.tool_calls, reply.reasoning) == ([], None)
    assert isinstance(first := reply.logprobs[0], Logprob)
    assert first.top[0] == (first.token_id, first.logprob) and len(first.top) == 2
    assert (stats.prompt_tokens, stats.generated_tokens) == (len(llm.prompt_ids(CHAT)), 3)
    assert stats.cached_tokens < stats.prompt_tokens and stats.steps >= 1
    assert stats.accepted_tokens <= stats.drafted_tokens
    assert stats.prefill_seconds + stats.decode_seconds > 0 and json.dumps(dict(stats))

    async def collect():
        return [chunk async for chunk in llm.astream(prompt="a")]

    for *chunks, last in (list(llm.stream(prompt="a")), asyncio.run(collect())):
        assert [chunk.text for chunk in chunks] == list("xyz")
        assert [chunk.token_ids for chunk in chunks] == [[id_] for id_ in XYZ]
        assert isinstance(last, Chunk) and last.finish_reason == "stop" and last.stats
        assert (last.logprobs, last.tool_calls, last.reasoning) == (None, [], "")
    replies = llm.batch(prompts=["a", [BOS, ID["x"]], CHAT])
    assert [it.text for it in replies] == ["xyz", "yz", "xyz"]

    logits = llm.logits(token_ids=XYZ)
    assert logits.dtype == np.float32 and logits.shape == (3, len(ID))
    assert logits.argmax(axis=1).tolist()[:2] == XYZ[1:]
    np.testing.assert_allclose(llm.score(prompt=XYZ), [0, 0], atol=1e-3)
    ids = llm.tokenize(text="lime")
    assert ids == [BOS, *llm.tokenize("lime", add_special_tokens=False)]
    assert llm.detokenize(ids=ids) == "lime"
    assert llm.detokenize(ids, skip_special_tokens=False).startswith("<s>")


def test_records_are_made_with_the_same_arguments():
    stats = Stats(1, 0, 1, 1, 0, 0, 0.1, 0.2)
    call, logprob = ToolCall("id", "f", {}), Logprob(5, -1.0, [])
    assert dict(call) == {"id": "id", "name": "f", "arguments": {}}
    for kind, middle in ((Completion, ("stop", [logprob])), (Chunk, ([logprob], "stop"))):
        made = kind("x", [5], *middle, stats, [call], "hm")
        assert (made.finish_reason, made.reasoning, made.stats) == ("stop", "hm", stats)
    assert stats.decode_seconds == 0.2
    assert citric_rs.__version__ == metadata.version("citric-rs")


class Flag(pydantic.BaseModel, extra="forbid"):
    on: bool


def test_parameters(llm):
    def text(**params):
        return llm.generate("a", **params).text

    assert text(max_tokens=2) == text(stop="z") == text(stop=["q", "z"]) == "xy"
    assert (
        text(max_tokens=None, speculate=0) == text(speculate=4) == text(speculate="auto") == "xyz"
    )
    endless = llm.generate("a", ignore_eos=True)
    assert (len(endless.token_ids), endless.finish_reason) == (128, "length")
    hot = {"temperature": 50.0, "max_tokens": 3, "seed": 7}
    assert text(**hot, top_k=0) == text(**hot, top_k=0) != "xyz"
    assert text(**hot, top_k=1) == text(**hot, top_p=1e-6) == text(**hot, min_p=1.0) == "xyz"
    assert text(logit_bias={ID["q"]: 100}, max_tokens=2) == "qq"
    again = {"max_tokens": 5, "ignore_eos": True, "temperature": 0}
    assert text(**again) == "xyzx"
    for penalty in ("presence_penalty", "frequency_penalty", "repetition_penalty"):
        # The bias makes `x` and `q` close rivals, and only `x` has been used.
        rivals = again | {"logit_bias": {ID["x"]: -21.0, ID["q"]: 1.0}}
        if penalty == "repetition_penalty":
            rivals = again | {"logit_bias": {ID["q"]: 15.0}}
        assert text(**rivals) == "xyzx" and text(**rivals, **{penalty: 2.0}) == "xyzq"
    assert text(regex="li(me)") == "lime"
    assert text(json_schema={"const": [1]}) == "[1]"
    assert Flag.model_validate_json(text(json_schema=Flag))


def test_tools_and_thinking(caller):
    tools = [{"name": "f"}, {"type": "function", "function": {"name": "g", "parameters": Flag}}]
    with load(caller, threads=1) as llm:
        reply = llm.generate(CHAT, tools=tools, tool_choice="auto", template_args={"mood": "a"})
        (call,) = reply.tool_calls
        assert (reply.reasoning, reply.finish_reason) == ("hm", "tool_calls")
        assert (call.name, call.arguments) == ("f", {"a": 1})
        chat = [
            *CHAT,
            {"role": "assistant", "content": reply.text, "tool_calls": reply.tool_calls},
            {"role": "tool", "tool_call_id": call.id, "content": "done"},
        ]
        assert llm.generate(chat, tools=tools, tool_choice="g").tool_calls[0].name == "g"
        one = llm.generate(chat, tools=tools, tool_choice="required", parallel_tool_calls=False)
        assert len(one.tool_calls) == 1
        assert llm.generate(chat, tools=tools, tool_choice="none").tool_calls == []


def test_errors(xyz, tmp_path):
    assert issubclass(ContextOverflowError, RequestError) and issubclass(RequestError, ValueError)
    assert issubclass(RequestError, CitricError) and issubclass(ModelError, CitricError)
    with pytest.raises(ModelError):
        load(tmp_path / "absent")
    llm = load(xyz, context=8)
    with pytest.raises(RequestError):
        llm.generate("a", top_p=7)
    with pytest.raises(ContextOverflowError):
        llm.generate("q" * 99)
    llm.close()
    with pytest.raises(CitricError):
        llm.generate("a")


def test_convert(files, tmp_path):
    stages = []
    report = convert(
        model=files / "float",
        output=tmp_path / "out",
        weights="ternary",
        bits=3.0,
        calibration=files / "text.txt",
        windows=2,
        window_tokens=32,
        revision=None,
        threads=1,
        progress=lambda stage, done, total: stages.append(stage),
    )
    assert stages and report.bytes < report.source_bytes and report.bits_per_weight <= 3.0
    assert report.perplexity_before > 1 < report.perplexity_after


def test_the_lm_eval_back_end(xyz):
    from lm_eval.api.instance import Instance
    from lm_eval.api.registry import get_model

    import citric_rs.evaluate.harness  # noqa: F401

    def asking(*arguments):
        return [Instance("loglikelihood", {}, arguments, 0)]

    model = get_model("citric").create_from_arg_string(
        f"pretrained={xyz},backend=lut,weights=q8,threads=1", {"batch_size": 2, "device": "cpu"}
    )
    assert model.generate_until(asking("a", {"until": ["z"], "max_gen_toks": 9})) == ["xy"]
    assert model.loglikelihood(asking("a", "xy")) == [(pytest.approx(0, abs=1e-3), True)]
    assert model.loglikelihood_rolling(asking("q"))[0] < -10
