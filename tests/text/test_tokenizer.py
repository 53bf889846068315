"""Tokenizers from tokenizer.json and from GGUF metadata."""

import json
from functools import cache

import pytest
import tokenizers

import scripted
from citric_rs import ModelError, RequestError
from citric_rs.text import folder_vocab, gguf_vocab, tokenizer
from citric_rs.text.detokenizer import Detokenizer

SEPARATOR = "\n__ggml_vocab_test__\n"
TEXTS = [
    "lime",
    " lime",
    "<s>lime",
    "  two  spaces\n\ttab",
    "naïve 🍋 日本語 12345 don't",
    "x" * 300,
]


def decode(vocab, ids):
    decoder = Detokenizer(vocab)
    return "".join(map(decoder.push, ids)) + decoder.finish()


def without(metadata, key):
    return {name: value for name, value in metadata.items() if name != f"tokenizer.ggml.{key}"}


@pytest.fixture(scope="module")
def cases(shared):
    @cache
    def read(name):
        stem = f"data/vocab/ggml-vocab-{name}.gguf"
        texts = (shared / f"{stem}.inp").read_bytes().decode().removesuffix(SEPARATOR)
        lines = (shared / f"{stem}.out").read_text().splitlines()
        ids = [[int(id_) for id_ in line.split()] for line in lines]
        return list(zip(texts.split(SEPARATOR), ids, strict=True))

    return read


@pytest.mark.parametrize(
    ("name", "bos"), [("llama-spm", 1), ("llama-bpe", 128000), ("qwen2", None), ("gemma-4", 2)]
)
def test_published_vocabularies_give_their_expected_ids(vocabulary, cases, name, bos):
    vocab = gguf_vocab.from_metadata(vocabulary(name))
    assert len(cases(name)) == 46
    for text, ids in cases(name):
        assert vocab.encode(vocab.escape(text), add_special_tokens=False) == ids, text
        assert decode(vocab, ids) == text
    assert vocab.encode("") == ([] if bos is None else [bos])


@pytest.mark.parametrize("name", ["llama-bpe", "qwen2"])
def test_a_known_vocabulary_needs_no_name_for_its_splitter(vocabulary, cases, name):
    vocab = gguf_vocab.from_metadata(without(vocabulary(name), "pre"))
    for text, ids in cases(name):
        assert vocab.encode(text, add_special_tokens=False) == ids, text


UNKNOWN_BPE = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.tokens": ["1", "2", "12"],
    "tokenizer.ggml.merges": ["1 2"],
}


def test_an_unknown_vocabulary_needs_the_override():
    with pytest.raises(ModelError, match=r"lacks tokenizer\.ggml\.pre.*pre_tokenizer="):
        gguf_vocab.from_metadata(UNKNOWN_BPE)
    assert gguf_vocab.from_metadata(UNKNOWN_BPE, pre_tokenizer="llama-bpe").encode("12") == [2]
    assert gguf_vocab.from_metadata(UNKNOWN_BPE, pre_tokenizer="qwen2").encode("12") == [0, 1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pre": "klingon"}, "'klingon' is not supported"),
        ({"model": "bert"}, "'bert'"),
        ({"pre": "qwen2", "merges": ["1 3"]}, "damaged"),
        ({"pre": "qwen2", "token_type": [1]}, "damaged"),
        ({"model": "llama"}, r"lacks the key tokenizer\.ggml\.scores"),
    ],
)
def test_a_bad_vocabulary_is_refused_by_name(change, message):
    metadata = UNKNOWN_BPE | {f"tokenizer.ggml.{key}": value for key, value in change.items()}
    with pytest.raises(ModelError, match=message):
        gguf_vocab.from_metadata(metadata)


def test_a_gguf_vocabulary_agrees_with_the_tokenizer_json_it_came_from(smollm_135m):
    source = json.loads((smollm_135m / "tokenizer.json").read_bytes())
    tokens = sorted(source["model"]["vocab"], key=source["model"]["vocab"].get)
    control = {token["id"] for token in source["added_tokens"]}
    metadata = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if id_ in control else 1 for id_ in range(len(tokens))],
        "tokenizer.ggml.merges": source["model"]["merges"],
    }
    built, original = gguf_vocab.from_metadata(metadata), folder_vocab.from_folder(smollm_135m)
    for text in [*TEXTS, "<|im_start|>a 1 22  333\n\n"]:
        assert built.encode(text) == original.encode(text)


@pytest.mark.parametrize("family", ["sentencepiece", "byte-level"])
def test_tokenizer_json_gives_the_reference_ids_and_text(family, tmp_path, smollm_135m):
    folder = smollm_135m if family == "byte-level" else scripted.write(tmp_path, ["x"])
    reference = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    vocab = folder_vocab.from_folder(folder)
    for text in TEXTS:
        ids = reference.encode(text).ids
        assert vocab.encode(text) == ids
        assert decode(vocab, ids) == reference.decode(ids)


def test_a_limit_stored_in_the_tokenizer_clips_nothing():
    backend = scripted.backend()
    backend.enable_truncation(4)
    backend.enable_padding(length=64)
    assert len(tokenizer.Tokenizer(backend).encode("z" * 20)) == 22


def test_bos_is_added_for_a_model_whose_tokenizer_omits_it():
    backend = scripted.backend()
    backend.post_processor = None
    vocab = tokenizer.Tokenizer(backend, bos=scripted.BOS)
    assert vocab.encode("a") == [scripted.BOS, scripted.ID["▁a"]]
    assert vocab.encode("a", add_special_tokens=False) == [scripted.ID["▁a"]]


def test_rows_that_pad_the_vocabulary_have_no_text():
    vocab = tokenizer.Tokenizer(scripted.backend())
    assert decode(vocab, [scripted.ID["x"], len(scripted.TOKENS) + 5, scripted.ID["y"]]) == "xy"


def test_a_lone_surrogate_is_refused():
    with pytest.raises(RequestError, match="character 1 is a lone surrogate"):
        tokenizer.Tokenizer(scripted.backend()).encode("a\udc80")


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer_config.json"])
def test_a_damaged_file_is_named(tmp_path, file):
    (scripted.write(tmp_path, ["x"]) / file).write_text("<html>")
    with pytest.raises(ModelError, match=file):
        folder_vocab.from_folder(tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        {"normalizer": {"type": "Precompiled", "precompiled_charsmap": "AAAA"}},
        {"model": {"type": "BPE", "vocab": {}, "merges": [], "unk_token": "absent"}},
    ],
    ids=["panics", "cannot encode"],
)
def test_a_tokenizer_that_the_library_fails_on_is_a_model_error(change, tmp_path):
    file = scripted.write(tmp_path, ["x"]) / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(ModelError, match=r"tokenizer\.json"):
        folder_vocab.from_folder(tmp_path)
