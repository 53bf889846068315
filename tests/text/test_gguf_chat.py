"""A file like Microsoft's BitNet 2B4T GGUF: no splitter's name, a stale template, no turn end."""

import pytest
from tokenizers.pre_tokenizers import ByteLevel

import citric_rs
import tiny_gguf
import tiny_models

ORDINARY = [*sorted(ByteLevel.alphabet())[:255], "ĠĠ"]
CONTROL = ["<|begin_of_text|>", "<|end_of_text|>", "<|eot_id|>"]
BOS, EOS, EOT = 256, 257, 258


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    model = tiny_gguf.from_tiny(tiny_models.shared_build("bitnet-2b4t"), "bitnet-b1.58")
    model = model.with_matrices(tiny_gguf.ternary_as_i2_s, tables=False)
    model.keys |= {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.tokens": [*ORDINARY, *CONTROL],
        "tokenizer.ggml.merges": ["Ġ Ġ"],
        "tokenizer.ggml.token_type": [1] * 256 + [3] * 3,
        "tokenizer.ggml.bos_token_id": BOS,
        "tokenizer.ggml.eos_token_id": EOS,
        "tokenizer.chat_template": "Human: {{ messages[0].content }}\n\nBITNETAssistant: ",
    }
    return model.save(tmp_path_factory.mktemp("bitnet") / "model.gguf")


def test_loading_names_the_override(file):
    with pytest.raises(citric_rs.ModelError, match="pre_tokenizer"):
        citric_rs.load(file)


def test_a_turn_has_the_published_format_and_ends(file):
    turn = [{"role": "user", "content": "Hi"}]
    with citric_rs.load(file, pre_tokenizer="llama-bpe") as llm:
        prompt = llm.detokenize(llm.prompt_ids(turn), skip_special_tokens=False)
        reply = llm.generate(turn, logit_bias={EOT: 100})
    assert prompt == "<|begin_of_text|>User: Hi<|eot_id|>Assistant: "
    assert (reply.token_ids, reply.finish_reason) == ([], "stop")
