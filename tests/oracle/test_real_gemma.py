"""Gemma 3 270M in Q4_K_M, against llama.cpp on the same file.

The expected values come from the copy of llama.cpp in llama-cpp-python 0.3.38.
"""

import math

import pytest

import citric_rs

# `llama-tokenize -m FILE --ids --no-escape -f TEXT`
IDS = {
    "The lemon's juice holds 5.25% citric acid.": (
        "2 818 21905 236789 236751 17926 9258 236743 236810 236761 236778 236810 236908 114736 "
        "4920 236761"
    ),
    "Ünïcödé, Привет, Ελληνικά, שלום, مرحبا": (
        "2 238194 236749 238527 236755 55515 236859 236764 15745 8362 236764 23883 109959 42220 "
        "236764 14755 42737 236764 150423"
    ),
    "日本語のテキスト、中文。한국어 문장": (
        "2 94951 236945 95830 236951 55041 236924 114216 237430 16950 237851"
    ),
    "नमस्ते दुनिया สวัสดี ሰላም 🍋👩\u200d🔬 𓀀\x01": (
        "2 226767 19975 63168 48773 238168 237820 236743 246892 243767 237243 249689 236743 478 "
        "385 366 366 249732"
    ),
    "def f(x):\n\tif x >= 10:\r\n        return {'k': x}  # ok\n\n\n": (
        "2 2063 517 236769 236781 1473 107 255968 584 1123 6867 236743 236770 236771 236787 251 "
        "107 144 2060 16923 236767 2632 1123 236783 138 236865 7546 109"
    ),
    "  <table><td>a</td></table> <s>b</s> ▁c ": (
        "2 138 168 175 236746 183 176 236743 203 236763 212 236743 505 236743"
    ),
    "<start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n<unused7><eos>": (
        "2 105 2364 107 10979 106 107 105 4368 107 13 1"
    ),
}

# `llama-perplexity -m FILE -f TEXT -c 1024 -b 1024 --chunks 1 --no-escape`, where TEXT holds the
# first 12,000 bytes of WikiText-2's test split. It scores the second half of the window.
PERPLEXITY, WINDOW = 7.1873, 1024

# The lines `EOG token` of `llama-tokenize -v`
END_TOKENS = (1, 106, 212)


@pytest.fixture(scope="module")
def llm(real_gemma):
    with citric_rs.load(real_gemma, head="exact") as llm:
        yield llm


@pytest.mark.parametrize("text", IDS, ids=range(len(IDS)))
def test_token_ids(llm, text):
    assert llm.tokenize(text) == [int(id_) for id_ in IDS[text].split()]
    spelled = llm.detokenize(llm.tokenize(text), skip_special_tokens=False)
    assert spelled == "<bos>" + text.replace("▁", " ")


def test_perplexity_beyond_the_sliding_window(llm, shared):
    text = (shared / "data/wikitext2/test.txt").read_bytes()[:12_000].decode()
    scores = llm.score(llm.tokenize(text)[:WINDOW])[WINDOW // 2 :]
    assert math.exp(-scores.mean()) == pytest.approx(PERPLEXITY, rel=0.01)


def test_end_tokens(llm):
    assert llm.stop_tokens == END_TOKENS


def test_a_constraint_may_hold_the_html_tag_that_ends_replies(llm):
    reply = llm.generate("HTML: ", regex="<s>[a-z]{1,5}</s>!", temperature=0)
    assert reply.text.endswith("</s>!")


def test_the_command_continues_a_text_since_the_model_has_no_template(llm, real_gemma, citric):
    prompt = "The capital of France is"
    expected = llm.generate(prompt, max_tokens=6, temperature=0).text
    assert expected.strip() and not llm.is_chat_model
    options = ["--head", "exact", "--temperature", 0, "-n", 6]
    assert expected in citric("-m", real_gemma, *options, prompt).stdout
