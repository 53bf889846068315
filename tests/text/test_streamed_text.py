"""What a reply's tokens become on their way out."""

import random

import pytest

from citric_rs.replies.stop_strings import StopStrings
from scripted import BOS, EOS, EOT, ID, byte_tokens

LEMON = byte_tokens("🍋")


def test_a_character_in_four_tokens_arrives_whole(saying):
    llm = saying([*LEMON, "</s>"])
    chunks = list(llm.stream("a"))
    assert [chunk.text for chunk in chunks] == ["", "", "", "🍋", ""]
    assert llm.generate("a").text == "🍋"
    assert [chunk.finish_reason for chunk in chunks] == [None] * 4 + ["stop"]


def test_an_unfinished_character_becomes_one_replacement(saying):
    llm = saying([*LEMON, "</s>"])
    assert "".join(chunk.text for chunk in llm.stream("a", max_tokens=2)) == "\ufffd"
    reply = llm.generate("a", max_tokens=2)
    assert (reply.text, reply.finish_reason) == ("\ufffd", "length")
    assert llm.detokenize(reply.token_ids) == "\ufffd"


def test_a_continuation_keeps_its_space_and_an_answer_has_none(saying):
    llm = saying(["▁lime", "</s>"])
    assert llm.generate("a ripe").text == " lime"
    assert llm.generate(llm.tokenize("a ripe")).text == " lime"
    assert llm.generate([BOS]).text == "lime"
    assert llm.generate([{"role": "user", "content": "a ripe"}]).text == "lime"


@pytest.mark.parametrize("speculate", [0, 4])
def test_a_stop_string_across_tokens_is_cut(saying, speculate):
    llm = saying(["xE", "N", "Dy", "z"])
    params = {"stop": "END", "speculate": speculate}
    assert [chunk.text for chunk in llm.stream("a", **params) if chunk.text] == ["x"]
    reply = llm.generate("a", **params)
    assert (reply.text, reply.finish_reason) == ("x", "stop")
    assert reply.token_ids == [ID["xE"], ID["N"], ID["Dy"]]
    assert reply.stats.generated_tokens == 3


def test_held_text_is_released_at_the_end(saying):
    llm = saying(["xE", "N", "</s>"])
    assert [chunk.text for chunk in llm.stream("a", stop=["END"])] == ["x", "", "EN"]
    cut = llm.generate("a", stop=["END"], max_tokens=2)
    assert (cut.text, cut.finish_reason) == ("xEN", "length")


@pytest.mark.parametrize("end", ["</s>", "<|eot_id|>"])
def test_either_end_token_ends_the_reply_unprinted(saying, end):
    llm = saying(["x", end, "y"])
    assert set(llm.stop_tokens) == {EOS, EOT}
    reply = llm.generate("a")
    assert (reply.text, reply.token_ids, reply.finish_reason) == ("x", [ID["x"]], "stop")
    assert llm.generate("a", ignore_eos=True, max_tokens=3).text == "xy"


def test_stop_strings_agree_with_a_search_of_the_whole_text():
    rng = random.Random(0)

    def word(longest):
        return "".join(rng.choices("abc", k=rng.randint(1, longest)))

    for _ in range(2000):
        stops, pieces = [word(5) for _ in range(2)], [word(3) for _ in range(6)]
        matcher, text, shown = StopStrings(stops), "", ""
        for piece in pieces:
            text += piece
            shown += matcher.push(piece)
            if matcher.found:
                break
        starts = [text.index(stop) for stop in stops if stop in text]
        assert matcher.found == bool(starts)
        assert shown + matcher.finish() == text[: min(starts, default=None)]
