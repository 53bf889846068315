"""A prompt far beyond the context is refused at a cost that the context bounds."""

import pytest

import citric_rs
from citric_rs import ContextOverflowError, RequestError
from citric_rs.text.tokenizer import Tokenizer

TEXT = "a lime " * 600_000


@pytest.fixture
def encoded(monkeypatch):
    """The length of each text that is tokenized."""
    lengths, encode = [], Tokenizer.encode

    def counting(self, text, *arguments, **options):
        lengths.append(len(text))
        return encode(self, text, *arguments, **options)

    monkeypatch.setattr(Tokenizer, "encode", counting)
    return lengths


@pytest.mark.parametrize("call", ["generate", "score"])
@pytest.mark.parametrize(
    "prompt",
    [TEXT, "z" * len(TEXT), [{"role": "user", "content": TEXT}]],
    ids=["words", "one word", "chat"],
)
def test_4_mb_are_refused_without_tokenizing_them_all(prompt, call, saying, encoded):
    llm = saying(["x"], context=8192)
    with pytest.raises(ContextOverflowError, match=r"prompt is too long.* 8192"):
        getattr(llm, call)(prompt)
    assert sum(encoded) < len(TEXT) / 20


def test_a_long_text_of_long_tokens_fits(saying):
    rule = "=" * 100
    llm = saying([rule], context=1024)
    assert llm.generate(rule * 1022, max_tokens=1).stats.prompt_tokens == 1023


def test_a_text_beyond_the_context_can_still_be_tokenized(saying):
    llm = saying(["x"], context=64)
    assert len(llm.tokenize("z" * 50_000)) == len(llm.prompt_ids("z" * 50_000)) == 50_002


@pytest.mark.parametrize(
    ("prompt", "error"), [("", RequestError), ("z" * 100, citric_rs.ContextOverflowError)]
)
def test_a_batch_names_the_prompt_that_it_refuses(saying, prompt, error):
    llm = saying(["x"], context=64)
    with pytest.raises(error, match=r"^prompt at index 1: "):
        llm.batch(["a", prompt, "c"])
    with pytest.raises(error, match=r"^(?!.*index)"):
        llm.generate(prompt)
