"""`embed` against the hidden states of `transformers`."""

import json

import numpy as np
import pytest
import torch
from tokenizers import processors

import citric_rs
import scripted
import tiny_models
from citric_rs import ContextOverflowError, ModelError, RequestError

TEXTS = [tiny_models.tokens(count, seed=count) for count in (70, 1, 33)]
MODULE = "sentence_transformers.models."


def states(tiny, ids):
    with torch.no_grad():
        return tiny.oracle.model(torch.tensor([ids])).last_hidden_state[0].numpy()


def assert_close(found, expected):
    assert found.dtype == np.float32
    assert tiny_models.relative_error(found, np.stack(expected)) < 1e-4


def describe(folder, pooling, *others):
    """Writes the files of sentence-transformers."""
    paths = {"Transformer": "", "Pooling": "1_Pooling"} | {name: f"2_{name}" for name in others}
    modules = [{"path": path, "type": MODULE + name} for name, path in paths.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    if pooling is not None:
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return folder


@pytest.mark.parametrize("family", ["llama", "gemma4", "granite", "lfm2", "qwen3.5", "qwen3-moe"])
def test_the_default_is_the_last_tokens_state(tmp_path, family):
    tiny = tiny_models.shared_build(family)
    with citric_rs.load(tiny.save(tmp_path), weights="f32") as llm:
        found = llm.embed(TEXTS, normalize=False)
        assert_close(found, [states(tiny, ids)[-1] for ids in TEXTS])
        assert_close(llm.embed(TEXTS), found / np.linalg.norm(found, axis=1, keepdims=True))
        assert llm.embed([]).shape == (0, found.shape[1])


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_model_saved_as_qwen3_embedding_is(tmp_path, is_tied):
    """It has no head, no prefix on its names, and a tokenizer that adds an end token."""
    tiny = tiny_models.build("qwen3", vocab_size=320, tie_word_embeddings=is_tied)
    tiny.oracle.model.save_pretrained(tmp_path)
    tokenizer, end = scripted.backend(), [("</s>", scripted.EOS)]
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", None, end)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    flags = {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    describe(tmp_path, flags, "Normalize")
    texts = ["a lime", "a lemon and a lime"]
    with citric_rs.load(tmp_path, weights="f32") as llm:
        expected = [states(tiny, tokenizer.encode(text).ids)[-1] for text in texts]
        assert_close(llm.embed(texts, normalize=False), expected)
    with citric_rs.load(tmp_path) as llm:
        assert llm.embedding_ids("a") == [scripted.ID["▁a"], scripted.EOS]
        assert llm.embed(texts)[0] @ expected[0] > 0.9 * np.linalg.norm(expected[0])
        for call in () if is_tied else (llm.generate, llm.score):
            with pytest.raises(RequestError, match="without its vocabulary head"):
                call("a lime")


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_mean_tokens": True}, lambda x: x.mean(0)),
        ({"pooling_mode": "mean"}, lambda x: x.mean(0)),
        ({"pooling_mode_cls_token": True}, lambda x: x[0]),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, lambda x: x.sum(0) / len(x) ** 0.5),
        (
            {"pooling_mode_weightedmean_tokens": True},
            lambda x: np.average(x, 0, np.arange(len(x)) + 1),
        ),
    ],
)
def test_pooling_follows_the_files(tmp_path, pooling, pool):
    tiny = tiny_models.shared_build("llama")
    with citric_rs.load(describe(tiny.save(tmp_path), pooling), weights="f32") as llm:
        assert_close(llm.embed(TEXTS, False), [pool(states(tiny, ids)) for ids in TEXTS])


def test_a_gguf_files_keys_choose_the_pooling_and_the_end_token(tmp_path):
    def embedded(number, text):
        keys = {"keys": {"ggml.add_eos_token": True}, "model_keys": {"pooling_type": number}}
        file = scripted.write_gguf(tmp_path / str(number), ["</s>", "b"], **keys)
        with citric_rs.load(file, weights="f32") as llm:
            assert llm.embedding_ids(text)[-1] == scripted.EOS
            return llm.embed([text], normalize=False)[0, :2], len(llm.embedding_ids(text))

    # The end token's state lies on the second axis, and every other on the first.
    length = 32**0.5
    (last, _), (mean, count) = embedded(3, "a"), embedded(1, "a")
    assert last == pytest.approx([0, length], rel=1e-4)
    assert mean == pytest.approx([length * (count - 1) / count, length / count], rel=1e-4)
    with pytest.raises(ModelError, match="pooling 'rank'"):
        embedded(4, "a")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ([{"pooling_mode_max_tokens": True}], "pooling 'max_tokens'"),
        ([{"pooling_mode": ["cls", "mean"]}], r"pooling 'cls\+mean'"),
        ([{"pooling_mode": "mean"}, "Dense"], "a Dense module"),
        ([None], "1_Pooling.config.json is missing"),
    ],
)
def test_what_cannot_be_pooled_is_refused_and_still_generates(tmp_path, files, cause):
    with citric_rs.load(describe(scripted.write(tmp_path, ["a"]), *files)) as llm:
        with pytest.raises(ModelError, match=cause):
            llm.embed(["a"])
        assert llm.generate("b", max_tokens=1, temperature=0).text == "a"


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "bert"}, "`bert`, an encoder"),
        ({"model_type": "xlm-roberta"}, "`xlm-roberta`, an encoder"),
        ({"is_causal": False}, "bidirectional attention"),
    ],
)
def test_an_encoder_is_refused_by_name(tmp_path, config, cause):
    scripted.edit(scripted.write(tmp_path, ["a"]) / "config.json", **config)
    with pytest.raises(ModelError, match=cause):
        citric_rs.load(tmp_path)


def test_texts_share_steps_and_get_the_bits_that_they_get_alone(smollm):
    texts = ["Find the passage. " * 9 + f"Query {number}" for number in range(12)]
    before = smollm.engine.usage()["steps"]
    together = smollm.embed(texts)
    assert smollm.engine.usage()["steps"] - before < len(texts)
    for index in (0, 11):
        smollm.engine.clear_cache()
        assert np.array_equal(smollm.embed([texts[index]])[0], together[index])


@pytest.mark.parametrize(
    ("texts", "error", "cause"),
    [
        ("a", RequestError, r"pass \[text\]"),
        ([1, 2], RequestError, "index 0: a text is a str or a list of token ids, not 1"),
        (["a", ""], RequestError, "index 1: the text is empty"),
        ([[{"role": "user", "content": "a"}]], RequestError, "a text is a str"),
        ([[10**6]], RequestError, "out of range"),
        (["a", "b" * 5000], ContextOverflowError, "index 1"),
    ],
)
def test_bad_texts_are_refused(saying, texts, error, cause):
    with pytest.raises(error, match=cause):
        saying(["a"]).embed(texts)
