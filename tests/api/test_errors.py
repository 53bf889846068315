"""Bad input raises one of the package's errors, with the cause in its message."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import citric_rs
import scripted
from citric_rs import CitricError, ModelError, RequestError

UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    return scripted.write(tmp_path, ["x"])


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    with citric_rs.load(scripted.write(tmp_path_factory.mktemp("model"), ["x"])) as llm:
        yield llm


def test_an_unknown_architecture(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "mamba"}))
    with pytest.raises(ModelError, match="mamba"):
        citric_rs.load(folder)


@pytest.mark.parametrize("change", [{}, {UP: np.zeros((7, 32), np.float32)}], ids=["gone", "shape"])
def test_a_missing_or_misshapen_tensor(folder, change):
    tensors = load_file(folder / "model.safetensors")
    del tensors[UP]
    save_file(tensors | change, folder / "model.safetensors")
    with pytest.raises(ModelError, match=r"mlp.up_proj"):
        citric_rs.load(folder)


@pytest.mark.parametrize(
    "options",
    [
        {"weights": "q3"},
        {"head": "fast"},
        {"kv": "f8"},
        {"threads": 0},
        {"threads": -1},
        {"threads": 1.5},
        {"context": 0},
        {"context": 10**6},
        {"kv_budget": -1},
        {"kv_budget": "1GB"},
        {"prefix_cache": "no"},
        {"checkpoint": "packed.pt"},
        {"revision": "main"},
        {"pre_tokenizer": "qwen2"},
    ],
    ids=str,
)
def test_a_bad_load_option(folder, options):
    with pytest.raises(CitricError, match=next(iter(options))):
        citric_rs.load(folder, **options)


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("", "empty"),
        ([], "empty"),
        ([1, len(scripted.TOKENS)], f"token id {len(scripted.TOKENS)} is out of range"),
        ([-1], "token id -1"),
        ([2**70], "out of range"),
        ([1.0], "must be an integer"),
        (["two", "prompts"], "must be an integer"),
        (None, "not NoneType"),
        (b"bytes", "not bytes"),
        ({"role": "user", "content": "a"}, "list of chat messages"),
    ],
)
def test_a_bad_prompt(llm, prompt, cause):
    for call in (llm.generate, llm.stream, llm.astream, llm.score, llm.logits):
        with pytest.raises(RequestError, match=cause):
            call(prompt)


@pytest.mark.parametrize(
    "params",
    [
        {"max_new_tokens": 5},
        {"max_tokens": -1},
        {"max_tokens": 2.5},
        {"max_tokens": 10**40},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": "0"},
        {"top_k": -1},
        {"top_p": 1.5},
        {"min_p": -0.1},
        {"repetition_penalty": 0},
        {"presence_penalty": float("inf")},
        {"logit_bias": {10**6: 1}},
        {"logit_bias": {-1: 1}},
        {"logit_bias": {"x": 1}},
        {"seed": -1},
        {"seed": 2**64},
        {"stop": [""]},
        {"stop": 5},
        {"ignore_eos": "no"},
        {"logprobs": True},
        {"logprobs": -1},
        {"speculate": "yes"},
        {"speculate": 1000},
        {"template_args": {"a": 1}},
        {"json_schema": "{}"},
        {"regex": 1},
        {"tools": [{}]},
    ],
    ids=str,
)
def test_a_bad_parameter(llm, params):
    with pytest.raises(RequestError, match=next(iter(params))):
        llm.generate("a", **params)


def test_other_misuse(llm, saying):
    with pytest.raises(RequestError, match="list of prompts"):
        llm.batch("one prompt")
    with pytest.raises(RequestError, match="out of range"):
        llm.detokenize([10**6])
    with pytest.raises(RequestError, match="no chat template"):
        saying(["x"], template=None).generate([{"role": "user", "content": "a"}])


def test_a_closed_model(folder):
    with citric_rs.load(folder) as llm:
        pass
    llm.close()
    with pytest.raises(CitricError, match="closed"):
        llm.generate("a")
