"""Builds a tokenizer for a folder that has no `tokenizer.json`, from the files of older formats."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

from citric_rs.errors import ModelError
from citric_rs.support.side_files import read_json, read_text
from citric_rs.text import backends, splitters
from citric_rs.text.backends import Kind

_SPLITTER_OF_CLASS = {"Qwen2Tokenizer": "qwen2", "GPT2Tokenizer": "gpt-2"}


def from_sentencepiece(
    file: Path, config: Mapping[str, Any]
) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """The tokenizer of a `tokenizer.model`, and the defaults that it gives the config."""
    proto = _parse(file)
    trainer, rules = proto.trainer_spec, proto.normalizer_spec
    tokens = [piece.piece for piece in proto.pieces]
    backends.check_lengths(tokens)
    # A fine-tune may give a spare piece a new spelling.
    known = set(tokens)
    for id_, entry in (config.get("added_tokens_decoder") or {}).items():
        if 0 <= int(id_) < len(tokens) and entry["content"] not in known:
            tokens[int(id_)] = entry["content"]
    pieces = list(zip(tokens, proto.pieces, strict=True))

    model: models.Model
    if trainer.model_type == trainer.UNIGRAM:
        scored = [(token, piece.score) for token, piece in pieces]
        model = models.Unigram(scored, trainer.unk_id, trainer.byte_fallback)
    elif trainer.model_type == trainer.BPE:
        scores = {token: piece.score for token, piece in pieces if piece.type == Kind.NORMAL}
        model = models.BPE(
            {token: id_ for id_, token in enumerate(tokens)},
            backends.merges_by_score(scores),
            unk_token=tokens[trainer.unk_id],
            fuse_unk=True,
            byte_fallback=True,
        )
    else:
        raise ModelError(f"{file} is neither BPE nor Unigram; put a tokenizer.json beside it")

    add_space = rules.add_dummy_prefix and config.get("add_prefix_space") is not False
    backend = backends.sentencepiece(model, add_space=add_space)
    # Unless the config asks for the legacy way, `transformers` adds no space after a control token.
    scheme = "never" if not add_space else "always" if config.get("legacy") else "first"
    backend.normalizer = normalizers.Sequence(_normalizers(rules))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    is_control = {
        token: piece.type != Kind.USER_DEFINED or backends.is_spelled_as_control(token)
        for token, piece in pieces
        if piece.type in backends.ADDED_KINDS
    }
    backend.add_tokens(
        [AddedToken(token, normalized=False, special=it) for token, it in is_control.items()]
    )
    ids = {"bos_token": trainer.bos_id, "eos_token": trainer.eos_id, "unk_token": trainer.unk_id}
    named = {name: tokens[id_] for name, id_ in ids.items() if 0 <= id_ < len(tokens)}
    return backend, {"add_bos_token": True, **named}


def _parse(file: Path) -> Any:
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2

    refusal = (
        f"{file} is not a SentencePiece model. Download it again, or if it is in tiktoken's "
        "format, as Llama 3's is, put the model's tokenizer.json beside it"
    )
    try:
        proto = sentencepiece_model_pb2.ModelProto.FromString(file.read_bytes())
    except DecodeError as error:
        raise ModelError(refusal) from error
    if not proto.pieces:
        raise ModelError(refusal)
    return proto


def _normalizers(rules: Any) -> list[Any]:
    steps: list[Any] = []
    if rules.precompiled_charsmap:
        steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r" +(?= |\z)"), ""))
    return steps


def from_merges(file: Path, config: Mapping[str, Any]) -> tokenizers.Tokenizer:
    """The tokenizer of a `merges.txt` and the `vocab.json` beside it."""
    name = str(config.get("tokenizer_class")).removesuffix("Fast")
    if name not in _SPLITTER_OF_CLASS:
        raise ModelError(
            f"{file} can be read only for the tokenizer_class {' or '.join(_SPLITTER_OF_CLASS)}, "
            f"and this model's is {name}; put its tokenizer.json beside it"
        )
    lines = (read_text(file) or "").split("\n")
    pairs = (line.split(" ") for line in lines if line and not line.startswith("#version"))
    return backends.byte_level(
        read_json(file.with_name("vocab.json")),
        [(left, right) for left, right in pairs],
        splitters.BY_NAME[_SPLITTER_OF_CLASS[name]],
    )
