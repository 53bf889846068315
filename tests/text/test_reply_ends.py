"""The tokens at which a reply ends."""

import pytest

import citric_rs
import scripted
from citric_rs.replies.stop_strings import StopStrings

END, START = "<|im_end|>", "<|im_start|>"
CHAT = [{"role": "user", "content": "a"}]


def reply_of(model, **params):
    with citric_rs.load(model, threads=1) as llm:
        reply = llm.generate(CHAT, max_tokens=4, **params)
    return reply.text, reply.finish_reason


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("tokenizer_config.json", {"eos_token": END}),
        ("tokenizer_config.json", {"eos_token": {"content": END}}),
        ("tokenizer_config.json", {"extra_special_tokens": {"eot_token": END}}),
        ("tokenizer_config.json", {"chat_template": "{{ messages[0].content }}" + END + ":"}),
        ("special_tokens_map.json", {"eos_token": END}),
    ],
    ids=["eos", "eos as an object", "eot", "template", "older file"],
)
def test_a_fine_tunes_own_end_token_ends_the_reply(file, settings, tmp_path):
    scripted.write(tmp_path, ["Yes.", END, " more"], control=[END])
    (tmp_path / "special_tokens_map.json").write_text("{}")
    assert reply_of(tmp_path)[1] == "length"
    scripted.edit(tmp_path / file, **settings)
    assert reply_of(tmp_path) == ("Yes.", "stop")


@pytest.mark.parametrize("speculate", [0, 4])
@pytest.mark.parametrize(
    ("stop", "text"),
    [(START, "Yes."), (f"{START}user", "Yes."), (f".{START}", "Yes"), (f"s.{START}us", "Ye")],
)
def test_a_stop_string_may_spell_a_control_token(saying, stop, text, speculate):
    llm = saying(["Yes.", START, "user", " more", "</s>"], control=[START])
    params = {"stop": [stop], "speculate": speculate, "ignore_eos": True}
    reply = llm.generate(CHAT, **params)
    assert (reply.text, reply.finish_reason) == (text, "stop")
    assert "".join(chunk.text for chunk in llm.stream(CHAT, **params)) == text


def test_a_control_token_that_starts_no_stop_string_leaves_no_trace(saying):
    llm = saying(["Yes.", START, "user", "</s>"], control=[START])
    assert llm.generate(CHAT, stop=[f"{START}system"]).text == "Yes.user"
    assert llm.generate(CHAT, stop=[f"{START}users"]).text == "Yes.user"


def test_one_of_many_stop_strings_is_found():
    matcher = StopStrings([f"<{number}>" for number in range(10_000)])
    assert [matcher.push(piece) for piece in ("a<", "1234", "5>b<9", "99>c")] == [
        *("a", "", "<12345>b", "")
    ]
    assert matcher.found


@pytest.mark.parametrize(
    "end",
    ["<|file_sep|>", "<|repo_name|>", "<|fim_pad|>", "<|end|>", "<EOT>", "<｜end▁of▁sentence｜>"],
)
@pytest.mark.parametrize("is_typed_control", [True, False])
def test_a_gguf_model_ends_where_llama_cpp_does(end, is_typed_control, tmp_path):
    file = scripted.write_gguf(tmp_path, ["Yes.", end, "x"], control=[end] * is_typed_control)
    assert reply_of(file) == ("Yes.", "stop")


def test_a_gguf_key_names_the_separator_in_place_of_its_spelling(tmp_path):
    keys = {"ggml.fim_sep_token_id": scripted.ID["y"]}
    file = scripted.write_gguf(tmp_path, ["x", "<|file_sep|>", "z", "y"], keys=keys)
    assert reply_of(file) == ("xz", "stop")


def test_an_end_token_beyond_the_models_rows_is_left_out(tmp_path):
    scripted.edit(scripted.write(tmp_path, ["x", "</s>"]) / "tokenizer_config.json", eos_token=END)
    assert reply_of(tmp_path) == ("x", "stop")
