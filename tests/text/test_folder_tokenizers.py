"""The files beside a folder's weights, read as `transformers` reads them."""

import io
import json
import shutil

import pytest
import sentencepiece
import transformers

import citric_rs
import scripted
from citric_rs import ModelError, quantize
from citric_rs.text import folder_vocab
from citric_rs.text.detokenizer import Detokenizer

CHAT = [{"role": "user", "content": "a"}]
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
TOOL_TEMPLATE = "{# <tool_call> #}tool {{ tools[0].function.name }}\n" + scripted.TEMPLATE
TEXTS = [
    "a lime<|new|>a lime",
    "a  <|new|>  lime <|other|> a",
    "a <s>the lemon</s> tree",
    "naïve 🍋 日本語 12345\n\n\tdon't",
]


def assert_agrees_with_transformers(folder, texts=TEXTS):
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    vocab = folder_vocab.from_folder(folder)
    for text in texts:
        ids = reference.encode(text)
        assert vocab.encode(text) == ids, text
        decoder = Detokenizer(vocab)
        assert "".join(map(decoder.push, ids)) == reference.decode(ids, skip_special_tokens=True)
    return vocab


NEXT = len(scripted.TOKENS)


@pytest.mark.parametrize(
    "settings",
    [
        {"added_tokens_decoder": {NEXT: {"content": "<|new|>", "special": True}}},
        {"added_tokens_decoder": {NEXT: {"content": "<|new|>", "normalized": False}}},
        {
            "added_tokens_decoder": {
                NEXT + 1: {"content": "<|new|>", "special": True, "lstrip": True, "rstrip": True},
                NEXT: {"content": "<|other|>", "special": True},
            }
        },
        {"additional_special_tokens": ["<|other|>", "<|new|>"]},
        {"extra_special_tokens": {"image_token": "<|new|>"}},
        {"pad_token": "<|new|>"},
    ],
    ids=["control", "ordinary", "stripping", "additional", "extra", "named"],
)
def test_tokens_that_only_the_config_lists(settings, tmp_path):
    config = scripted.write(tmp_path, ["x"]) / "tokenizer_config.json"
    scripted.edit(config, tokenizer_class="PreTrainedTokenizerFast", eos_token="</s>", **settings)
    vocab = assert_agrees_with_transformers(tmp_path)
    assert vocab.token_id("<|new|>") >= NEXT


def test_a_message_cannot_spell_a_token_that_only_the_config_lists(tmp_path):
    scripted.write(tmp_path, ["<|new|>"])
    scripted.backend().save(str(tmp_path / "tokenizer.json"))
    listed = {NEXT: {"content": "<|new|>", "special": True}}
    scripted.edit(tmp_path / "tokenizer_config.json", added_tokens_decoder=listed)
    with citric_rs.load(tmp_path) as llm:
        assert NEXT in llm.prompt_ids("<|new|>")
        assert NEXT not in llm.prompt_ids([{"role": "user", "content": "<|new|>"}])


@pytest.mark.parametrize("listed", [["<|new|>"], {"x": {"content": "a"}}, {"5": {}}, {"5": "a"}])
def test_a_damaged_list_of_tokens_names_its_file(listed, tmp_path):
    config = scripted.write(tmp_path, ["x"]) / "tokenizer_config.json"
    scripted.edit(config, added_tokens_decoder=listed)
    with pytest.raises(ModelError, match=r"tokenizer_config\.json"):
        folder_vocab.from_folder(tmp_path)


def with_sentencepiece(folder, **options):
    """A scripted model with a trained `tokenizer.model`, whose options are Llama's."""
    words = ["the", "a", "lemon", "lime", "tree", "is", "grown", "for", "its", "sour", "fruit"]
    lines = (" ".join(words[at % 7 :: at % 3 + 1]) for at in range(50))
    model = io.BytesIO()
    llama = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines,
        model_writer=model,
        vocab_size=len(scripted.TOKENS),
        hard_vocab_limit=False,
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
        **llama | options,
    )
    scripted.write(folder, ["x"], with_tokenizer=False)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.mark.parametrize(
    "options", [{}, {"model_type": "unigram"}, {"add_dummy_prefix": False}], ids=str
)
def test_a_folder_with_only_tokenizer_model(options, tmp_path):
    reference = with_sentencepiece(tmp_path, **options)
    with citric_rs.load(tmp_path) as llm:
        for text in ["the lemon tree", "a  sour\nlime ", TEXTS[-1]]:
            assert llm.tokenize(text) == [reference.bos_id(), *reference.encode(text)]
            assert llm.detokenize(llm.tokenize(text)) == text
        assert llm.generate("a lime", max_tokens=2).stats.generated_tokens == 2


@pytest.mark.parametrize("legacy", [False, True])
def test_tokenizer_model_with_its_config(legacy, tmp_path):
    size = with_sentencepiece(tmp_path).vocab_size()
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "add_bos_token": True}
    settings["additional_special_tokens"] = ["<|new|>"]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<|new|>": size}))
    vocab = assert_agrees_with_transformers(tmp_path)
    assert size not in vocab.encode(vocab.escape("a<|new|>"))


def test_gemmas_turn_marks_are_control_tokens_in_a_bare_tokenizer_model(tmp_path):
    with_sentencepiece(tmp_path, user_defined_symbols=["<start_of_turn>", "<table>"])
    vocab = folder_vocab.from_folder(tmp_path)
    assert vocab.is_control(vocab.token_id("<start_of_turn>"))
    assert not vocab.is_control(vocab.token_id("<table>"))


@pytest.mark.parametrize("data", [b"IQ== 0\nIg== 1\n", b""], ids=["tiktoken", "empty"])
def test_another_kind_of_tokenizer_model_is_refused(data, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(data)
    with pytest.raises(ModelError, match=r"not a SentencePiece model.*tokenizer\.json"):
        folder_vocab.from_folder(tmp_path)


def test_a_folder_with_only_vocab_json_and_merges(smollm_135m, tmp_path):
    model = json.loads((smollm_135m / "tokenizer.json").read_bytes())["model"]
    (tmp_path / "vocab.json").write_text(json.dumps(model["vocab"]))
    (tmp_path / "merges.txt").write_bytes("\r\n".join(["#version: 0.2", *model["merges"]]).encode())
    shutil.copy(smollm_135m / "tokenizer_config.json", tmp_path)
    assert_agrees_with_transformers(tmp_path, [*TEXTS, "<|im_start|>a 1 22  333\n\n"])


def with_named_templates(place, folder):
    reply = ["<tool_call>", '{"name": "f", "arguments": {}}', "</tool_call>", "</s>"]
    if place == "gguf":
        return scripted.write_gguf(folder, reply, keys={"chat_template.tool_use": TOOL_TEMPLATE})
    named = {"default": scripted.TEMPLATE, "tool_use": TOOL_TEMPLATE}
    if place == "config":
        listed = [{"name": name, "template": text} for name, text in named.items()]
        return scripted.write(folder, reply, template=listed)
    source = scripted.write(folder / "source", reply, template=None)
    (source / "chat_template.jinja").write_text(named["default"])
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/tool_use.jinja").write_text(named["tool_use"])
    if place == "files":
        return source
    quantize.convert(source, folder / "converted", weights="q8", windows=2, window_tokens=16)
    return folder / "converted"


@pytest.mark.parametrize("place", ["config", "files", "converted", "gguf"])
def test_the_template_named_tool_use_serves_requests_with_tools(place, tmp_path):
    with citric_rs.load(with_named_templates(place, tmp_path)) as llm:
        assert "tool f" in llm.detokenize(llm.prompt_ids(CHAT, {"tools": TOOLS}))
        assert "tool" not in llm.detokenize(llm.prompt_ids(CHAT))
        assert [call.name for call in llm.generate(CHAT, tools=TOOLS).tool_calls] == ["f"]


def test_a_template_given_at_load_replaces_both(tmp_path):
    folder = with_named_templates("config", tmp_path)
    with citric_rs.load(folder, chat_template="lime") as llm:
        assert llm.detokenize(llm.prompt_ids(CHAT, {"tools": TOOLS})) == "lime"


SIDE_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
]


@pytest.fixture
def folder(tmp_path):
    scripted.write(tmp_path, ["x", "<|eot_id|>", "y"])
    (tmp_path / "chat_template.jinja").write_bytes(f"é\n{scripted.TEMPLATE}\n:\n".encode())
    return tmp_path


def outcome(folder):
    with citric_rs.load(folder) as llm:
        return llm.prompt_ids(CHAT), llm.generate(CHAT).text


def save_as_windows_does(file, encoding):
    text = file.read_text("utf-8") + "\n" * (file.suffix == ".json")
    file.write_text(text, encoding, newline="\r\n")


@pytest.mark.parametrize("name", SIDE_FILES)
def test_a_byte_order_mark_and_crlf_change_nothing(name, folder):
    expected = outcome(folder)
    save_as_windows_does(folder / name, "utf-8-sig")
    assert outcome(folder) == expected


@pytest.mark.parametrize("name", SIDE_FILES)
def test_utf_16_is_read_or_called_what_it_is_not(name, folder):
    expected = outcome(folder)
    save_as_windows_does(folder / name, "utf-16")
    if name in ("tokenizer_config.json", "chat_template.jinja"):
        assert outcome(folder) == expected
    else:
        with pytest.raises(ModelError, match=f"{name}.*UTF-8"):
            outcome(folder)


def test_a_template_in_a_legacy_encoding_is_refused(folder):
    save_as_windows_does(folder / "chat_template.jinja", "cp1252")
    with pytest.raises(ModelError, match=r"chat_template\.jinja.*save it as UTF-8"):
        outcome(folder)
