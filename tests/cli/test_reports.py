"""`citric info`, `check` and `bench`."""

import dataclasses
import json
import re

import numpy as np
import pytest

import citric_rs
from citric_rs import _core
from citric_rs.bench import gguf_shapes, shapes, texts

SMALL = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 8192}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128}
SMALL |= {"bos_token_id": 2, "eos_token_id": 1}


def test_info_foretells_the_load_without_doing_it(citric, smollm, smollm_135m, tmp_path):
    facts = json.loads(citric("info", smollm_135m, "--json", CITRIC_CACHE=str(tmp_path)).stdout)
    assert not list(tmp_path.iterdir())
    for key in ("architecture", "vocab_size", "context", "isa", "threads", "head"):
        assert facts[key] == smollm.info[key]
    for key in ("bits_per_weight", "bytes_per_token"):
        assert facts[key] == pytest.approx(smollm.info[key], rel=0.02)

    text = citric("info", "-m", smollm_135m, "--weights", "q8", "--context", 512).stdout
    for row in ("parameters +134,515,008", "BF16", "bits per weight +8.50", "context +512"):
        assert re.search(row, text)


def test_check_passes_on_a_real_model(citric, smollm, smollm_135m):
    result = json.loads(citric("check", smollm_135m, "--json").stdout)
    assert result["perplexity"] == pytest.approx(np.exp(-smollm.score(texts.PARAGRAPH).mean()))
    assert 10 < result["perplexity"] < 60
    assert result["sketch"]["positions"] > 24 * len(texts.OPENINGS) > result["tokens"] > 91
    assert result["kernels"]
    assert result["ok"]


def test_check_fails_on_a_shortlist_that_is_too_short(citric, smollm_135m, monkeypatch):
    monkeypatch.setattr(_core, "check_kernels", list)
    assert "sketch head" in citric("check", smollm_135m, "--sketch-candidates", 2, status=1).stderr


def test_check_fails_on_a_wrong_kernel(citric, model, monkeypatch):
    wrong = {"isa": "avx2", "kernel": "q4", "error": float("nan"), "tolerance": 1e-5}
    monkeypatch.setattr(_core, "check_kernels", lambda: [wrong])
    result = citric("-m", model, "--check", status=1)
    assert re.match(r"perplexity over \d+ tokens: \d+\.\d\d\n", result.stdout)
    assert "FAILED" in result.stdout
    assert "avx2 q4" in result.stderr


@pytest.fixture
def small_shapes(monkeypatch, tmp_path):
    monkeypatch.setenv("CITRIC_CACHE", str(tmp_path))
    for name, shape in shapes.SHAPES.items():
        small = dataclasses.replace(shape, config=shape.config | SMALL)
        monkeypatch.setitem(shapes.SHAPES, name, small)


@pytest.mark.parametrize(
    ("name", "bits"), [("gemma3-1b-ternary", 1.6), ("gemma3-1b-q4", 4.5), ("bitnet-2b4t", 2.0)]
)
def test_each_shape_loads_at_the_bits_of_its_published_file(small_shapes, name, bits):
    with citric_rs.load(shapes.folder(name)) as llm:
        assert llm.info.bits_per_weight == pytest.approx(bits, abs=0.15)
        assert np.isfinite(llm.logits([2, 3, 4])).all()


@pytest.mark.parametrize(
    ("name", "file"), [("gemma3-1b-ternary", "gemma-3-1b-it"), ("bitnet-2b4t", "bitnet-2b-4t")]
)
def test_the_shapes_are_the_published_ones(shared, name, file):
    published = json.loads((shared / "shapes" / f"{file}.json").read_text())
    published.setdefault("head_dim", published["hidden_size"] // published["num_attention_heads"])
    assert shapes.SHAPES[name].config.items() <= published.items()


@pytest.mark.parametrize(
    ("name", "file", "billions"),
    [
        ("ternary-bonsai-1.7b", "ternary-bonsai-1.7b", 1.72),
        ("ternary-bonsai-8b", "qwen3-8b", 8.19),
        ("ternary-bonsai-2-27b", "qwen3.5-27b", 26.9),
        ("qwen3.5-4b", "qwen3.5-4b", 4.21),
    ],
)
def test_the_gguf_shapes_are_the_published_ones(shared, name, file, billions):
    published = json.loads((shared / "shapes" / f"{file}.json").read_text())
    published, shape = published.get("text_config", published), gguf_shapes.SHAPES[name]
    for ours, theirs in [
        ("block_count", "num_hidden_layers"),
        ("feed_forward_length", "intermediate_size"),
        ("attention.head_count", "num_attention_heads"),
        ("attention.head_count_kv", "num_key_value_heads"),
        ("ssm.time_step_rank", "linear_num_value_heads"),
    ]:
        assert shape.config.get(ours) == published.get(theirs)
    count = sum(np.prod(sizes) for _, sizes, _ in shape.tensors())
    assert count / 1e9 == pytest.approx(billions, rel=0.002)


@pytest.mark.parametrize("name", gguf_shapes.SHAPES)
def test_bench_runs_each_gguf_shape(name, citric, monkeypatch, tmp_path):
    shape = gguf_shapes.SHAPES[name]
    small = {"block_count": 4, "embedding_length": 1024, "feed_forward_length": 1024}
    per_layer = (key for key, it in shape.config.items() if isinstance(it, list) and len(it) > 4)
    small |= {key: shape.config[key][:4] for key in per_layer}
    small = dataclasses.replace(shape, config=shape.config | small | {"vocab_size": 16384})
    monkeypatch.setitem(gguf_shapes.SHAPES, name, small)
    flags = ["--shape", name, "-n", 2, "--prompt-tokens", 8, "--json"]
    info = json.loads(citric("bench", *flags, CITRIC_CACHE=str(tmp_path)).stdout)["info"]
    bits = {"Q1_0": 1.125, "TQ2_0": 2.06, "Q2_0": 2.25, "Q4_0": 4.5, "Q4_K_M": 4.8}[shape.kind]
    assert info["bits_per_weight"] == pytest.approx(bits, rel=0.06)
    assert info["head"] == ("sketch" if shape.kind not in ("Q1_0", "Q2_0") else "exact")


def test_bench_relates_each_rate_to_its_limit(citric, small_shapes):
    flags = ["--shape", "gemma3-1b-ternary", "-n", 4, "--prompt-tokens", 64, "--profile", "--json"]
    report = json.loads(citric("bench", *flags).stdout)
    results = report["results"]
    assert list(results) == [
        *("decode", "speculation", "streams_8", "streams_16", "streams_32", "prompt")
    ]
    assert report["info"]["head"] == "sketch"
    memory_limit = report["read_bytes_per_second"] / report["info"]["bytes_per_token"]
    assert results["decode"]["limit"] <= memory_limit
    for result in results.values():
        assert result["share_of_limit"] == result["tokens_per_second"] / result["limit"]
        assert sum(result["profile"].values()) > 0


def test_bench_prints_a_table(citric, model):
    table = citric("bench", model, "-n", 4).stdout
    assert re.search(r"^read rate +[\d.]+ GB/s$", table, re.MULTILINE)
    assert len(re.findall(r"tok/s +\d+% of the \w+ limit", table)) == 6


def test_citrics_bench_flag_prints_its_six_rows(citric, model):
    rows = citric("-m", model, "--bench").stdout.splitlines()
    assert [row[:28].rstrip() for row in rows] == [
        "single stream",
        "speculative K=4",
        *(f"batch {count} (aggregate)" for count in (8, 16, 32)),
        "prefill, 91 tokens",
    ]
    assert rows[4][29:].startswith("48 tok x 32 streams in ")
    assert re.fullmatch(r"prefill 91 tok in [\d.]+ ms \([\d.]+ tok/s\)", rows[5][29:])
