"""`classify` is the sums of `score`, normalised."""

import numpy as np
import pytest

import citric_rs
import scripted
import tiny_models
from citric_rs import ContextOverflowError, RequestError

CHOICES = ["lime", " lime", "a", "me and a lime " * 4, "limes", "é"]
LONG = "a lime and a lemon " * 9


def tiny_folder(folder, family):
    """Random weights under the scripted tokenizer."""
    scripted.write(folder, ["a"])
    sizes = {"vocab_size_per_layer_input": 320} if family == "gemma4" else {}
    return tiny_models.build(family, vocab_size=320, **sizes).save(folder)


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder = tiny_folder(tmp_path_factory.mktemp("llama"), "llama")
    with citric_rs.load(folder, weights="q8", threads=2) as llm:
        yield llm


def from_scores(llm, texts):
    sums = np.array([llm.score(text).sum(dtype=np.float64) for text in texts])
    odds = np.exp(sums - sums.max())
    return pytest.approx(list(odds / odds.sum()), rel=1e-9, abs=0)


@pytest.mark.parametrize("prompt", ["a", "a li", "a ", LONG, LONG + "li", "x" * 200 + "l"])
def test_a_choice_after_text_is_tokenized_with_it(llm, prompt):
    found = llm.classify(prompt, CHOICES)
    assert list(found) == CHOICES
    assert list(found.values()) == from_scores(llm, [prompt + choice for choice in CHOICES])


def test_a_choice_after_ids_gains_no_space(llm):
    ids, endings = [scripted.BOS, scripted.ID["a"]], {"lime": ["lime"], " lime": ["▁lime"]}
    texts = [ids + [scripted.ID[token] for token in tokens] for tokens in endings.values()]
    assert list(llm.classify(ids, list(endings)).values()) == from_scores(llm, texts)


def test_a_choice_after_messages_is_the_whole_reply(llm):
    chat = [{"role": "user", "content": "a lime"}]
    texts = [llm.prompt_ids(chat) + llm.tokenize(it, False) + [scripted.EOT] for it in CHOICES]
    assert list(llm.classify(chat, CHOICES).values()) == from_scores(llm, texts)


@pytest.mark.parametrize("family", ["qwen3", "gemma4", "lfm2", "qwen3.5", "gpt-oss"])
def test_every_kind_of_layer_gives_the_same_bits_cached_or_not(tmp_path, family):
    with citric_rs.load(tiny_folder(tmp_path, family), weights="q8", threads=2) as llm:
        for prompt in ("x" * 61, "x" * 62, "x" * 63, "x" * 90):
            expected = from_scores(llm, [prompt + choice for choice in CHOICES])
            first, again = (llm.classify(prompt, CHOICES) for _ in range(2))
            assert first == again
            assert list(first.values()) == expected


def test_more_choices_than_a_step_holds(llm):
    choices = [f" {number}" for number in range(1000, 1100)]
    found = llm.classify("a lime", choices)
    assert list(found.values()) == from_scores(llm, ["a lime" + choice for choice in choices])


def test_a_real_model_labels_a_ticket_in_one_step_after_a_cached_instruction(smollm):
    rules = "Say what each sentence is about, in one word. " * 40
    topics = [" music", " football", " cooking", " machine learning", " the weather"]
    smollm.classify(f"{rules}\nA violin sang.\nIt is about", topics)
    prompt = f"{rules}\nFry the onions in butter, then add salt.\nIt is about"
    before = smollm.engine.usage()["steps"]
    found = smollm.classify(prompt, topics)
    assert smollm.engine.usage()["steps"] == before + 1
    assert max(found, key=found.get) == " cooking"


def test_a_real_chat_ends_with_its_templates_token(smollm):
    chat, choices = [{"role": "user", "content": "Is ice cold?"}], ["Yes", "Yes, it is.", "No"]
    texts = [smollm.prompt_ids(chat) + smollm.tokenize(f"{it}<|im_end|>") for it in choices]
    assert list(smollm.classify(chat, choices).values()) == from_scores(smollm, texts)


@pytest.mark.parametrize(
    ("choices", "cause"),
    [
        ("ab", "a list of strings, not 'ab'"),
        ([], "choices is empty"),
        (["a", ""], "some text, not ''"),
        (["a", 1], "some text, not 1"),
        (["a", "b", "a"], "'a' 2 times"),
    ],
)
def test_bad_choices_are_refused(llm, choices, cause):
    with pytest.raises(RequestError, match=cause):
        llm.classify("a", choices)


@pytest.mark.parametrize("length", [5000, 5_000_000])
def test_a_choice_beyond_the_context_is_refused(llm, length):
    with pytest.raises(ContextOverflowError):
        llm.classify("a", ["b", "c" * length])
