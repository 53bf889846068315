"""Token types and splitters of GGUF vocabularies, against llama.cpp."""

import json
import zlib

import pytest
from tokenizers import pre_tokenizers

import citric_rs
import scripted
from citric_rs.chat.format import ChatFormat
from citric_rs.chat.prompt import encode_chat
from citric_rs.text import gguf_vocab, splitters
from citric_rs.text.detokenizer import Detokenizer

NORMAL, CONTROL, USER_DEFINED, UNUSED = 1, 3, 4, 5
CHAT = [{"role": "user", "content": "a"}]


def decode(vocab, ids):
    return "".join(map(Detokenizer(vocab).push, ids))


def scripted_vocabulary(kinds, name="Tiny"):
    """The scripted model's, and then these pairs of a spelling and a type."""
    tokens = [*scripted.TOKENS, *(token for token, _ in kinds)]
    usual = [CONTROL if token in scripted.CONTROL else NORMAL for token in scripted.TOKENS]
    return gguf_vocab.from_metadata(
        {
            "general.name": name,
            "tokenizer.ggml.model": "llama",
            "tokenizer.ggml.add_space_prefix": False,
            "tokenizer.ggml.tokens": tokens,
            "tokenizer.ggml.scores": [0.0] * len(tokens),
            "tokenizer.ggml.token_type": [*usual, *(kind for _, kind in kinds)],
        }
    )


NEXT = len(scripted.TOKENS)


@pytest.mark.parametrize("kind", [NORMAL, USER_DEFINED])
@pytest.mark.parametrize(
    "token", ["<start_of_turn>", "<end_of_turn>", "<|im_start|>", "<｜User｜>", "<fim_prefix>"]
)
def test_a_control_token_of_another_type_is_one_all_the_same(token, kind):
    vocab = scripted_vocabulary([(token, kind)])
    assert vocab.encode(f"a{token}b", False) == [scripted.ID["a"], NEXT, scripted.ID["b"]]
    assert NEXT not in vocab.encode(vocab.escape(token))
    assert decode(vocab, [NEXT]) == ""


@pytest.mark.parametrize("token", ["<table>", "<think>", "<tool_call>", "<|>", "|>"])
def test_other_user_defined_tokens_stay_text(token):
    vocab = scripted_vocabulary([(token, USER_DEFINED)])
    assert vocab.encode(vocab.escape(token), False) == [NEXT]
    assert decode(vocab, [NEXT]) == token


def test_a_turn_of_gemma_3_starts_with_one_id_whatever_its_type(tmp_path):
    marks = ["<start_of_turn>", "<end_of_turn>"]
    file = scripted.write_gguf(tmp_path, ["x", *marks], keys={"chat_template": ""})
    with citric_rs.load(file) as llm:
        assert llm.prompt_ids(CHAT)[:2] == [scripted.BOS, NEXT]


def test_the_tool_marks_of_gemma_4_are_control_tokens(vocabulary, shared):
    metadata = vocabulary("gemma-4")
    vocab = gguf_vocab.from_metadata(metadata)
    template = (shared / "data/chat-templates/gemma4.jinja").read_text()
    marks = ['<|"|>', "<|tool_call>", "<tool_call|>", "<|tool_response>", "<|channel>"]
    ids = [metadata["tokenizer.ggml.tokens"].index(mark) for mark in marks]
    assert {metadata["tokenizer.ggml.token_type"][id_] for id_ in ids} == {USER_DEFINED}

    typed = encode_chat(
        ChatFormat.of(template, vocab), vocab, [{"role": "user", "content": " ".join(marks)}]
    )
    assert " ".join(marks) in decode(vocab, typed)
    assert not set(ids[:-1]) & set(typed)

    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    tool = {"type": "function", "function": {"name": "weather", "parameters": parameters}}
    grammar = ChatFormat.of(template, vocab).call_form.grammar(
        vocab, [tool], several=False, answer=None
    )
    assert all(f"<[{id_}]>" in grammar for id_ in ids[:3])


@pytest.mark.parametrize(("name", "text"), [("Phi3", "a"), ("Phi 4 Mini Instruct", "\na")])
def test_only_phi_3s_control_tokens_swallow_white_space(name, text):
    vocab = scripted_vocabulary([("<|user|>", CONTROL)], name)
    assert decode(vocab, vocab.encode("<|user|>\na", False)) == text


def test_two_ids_of_one_spelling_both_decode():
    vocab = scripted_vocabulary([("▁lime", NORMAL), ("<|eot_id|>", CONTROL), ("x", USER_DEFINED)])
    for token, second in [("▁lime", NEXT), ("x", NEXT + 2)]:
        ids = [scripted.ID["a"], scripted.ID[token], second]
        assert decode(vocab, ids) == "a" + token.replace("▁", " ") * 2
    assert vocab.is_control(scripted.EOT) and vocab.is_control(NEXT + 1)
    assert vocab.piece(scripted.EOT) == vocab.piece(NEXT + 1) == b"<|eot_id|>"


def test_an_unused_token_has_no_text():
    vocab = scripted_vocabulary([("[PAD300]", UNUSED)])
    assert decode(vocab, [scripted.ID["a"], NEXT]) == "a"


MIXED = (
    "I'LL say they've 1234567 lemons; it's 3.14159 or 2,000$+<=>^~|`x`.\r\n\r\n"
    "def getHTTPResponse(self):\n\t\treturn a/b//\n/c  # ok!!!\n\n    \n  x = {'k': [10, 200]}\n"
    "Ünïcödé Привет, МИР! Ελληνικά 日本語のテキスト、中文。한국어 문장 नमस्ते दुनिया สวัสดี مرحبا ١٢٣٤ "
    "“quoted” — ½ ² 🍋🍋 end  "
)

# The CRC-32 of what `llama-tokenize -m FILE --ids --no-bos --no-escape -f TEXT` prints, without its
# newline, for `MIXED` and the vocabulary `unsplit` with each name as its `tokenizer.ggml.pre`.
# llama.cpp was the copy in llama-cpp-python 0.3.38. It calls `falcon_e` by the name `falcon3`.
CHECKSUMS = {
    3661646067: "llama-bpe llama3 llama-v3 falcon3 falcon_e falcon-h1 lfm2 midm-2.0 "
    "dbrx smaug-bpe minicpm5",
    1232135864: "qwen2 deepseek-r1-qwen megrez kormo stablelm2",
    3363285225: "qwen35",
    422078783: "tekken pixtral",
    2228736430: "gpt-4o llama4",
    2836711645: "smollm refact starcoder command-r minerva-7b",
    536213145: "gpt-2 phi-2 mpt olmo mellum trillion",
    1771234629: "deepseek-llm",
    2334738794: "deepseek-coder",
    2329168465: "deepseek-v3",
    3634875038: "falcon",
}


def unsplit(text):
    """A vocabulary in which any 16 bytes of `text` can merge, so that its ids show each cut."""
    spelled = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    ((data, _),) = spelled.pre_tokenize_str(text)
    spans = [data[at : at + size] for size in range(2, 17) for at in range(len(data) - size + 1)]
    spans = list(dict.fromkeys(spans))
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.tokens": [*sorted(spelled.alphabet()), *spans],
        "tokenizer.ggml.merges": [
            f"{span[:cut]} {span[cut:]}" for span in spans for cut in range(1, len(span))
        ],
    }


def test_every_splitter_cuts_as_llama_cpp_does():
    metadata, found = unsplit(MIXED), {}
    for name in splitters.BY_NAME:
        vocab = gguf_vocab.from_metadata(metadata | {"tokenizer.ggml.pre": name})
        found[name] = zlib.crc32(json.dumps(vocab.encode(MIXED, False)).encode())
    assert found == {name: crc for crc, names in CHECKSUMS.items() for name in names.split()}


@pytest.mark.parametrize(
    ("name", "ids"), [("falcon_e", [2]), ("pixtral", [2]), ("dbrx", [0, 1]), ("smaug-bpe", [0, 1])]
)
def test_only_some_splitters_take_a_word_whole_that_no_merge_makes(name, ids):
    keys = {"model": "gpt2", "pre": name, "tokens": ["a", "b", "ab"], "merges": []}
    vocab = gguf_vocab.from_metadata({f"tokenizer.ggml.{key}": it for key, it in keys.items()})
    assert vocab.encode("ab", False) == ids
