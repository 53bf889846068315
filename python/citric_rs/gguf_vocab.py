"""Builds a tokenizer from the vocabulary inside a GGUF file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from citric_rs.errors import ModelError
from citric_rs.tokenizer import Tokenizer, blaming


class _Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4


_ADDED_KINDS = {_Kind.UNKNOWN, _Kind.CONTROL, _Kind.USER_DEFINED}


@dataclass(frozen=True)
class _Splitter:
    """How a byte-level vocabulary cuts text into words before it merges their bytes."""

    patterns: tuple[str, ...]
    nfc: bool = False
    ignore_merges: bool = False
    add_bos: bool = False


_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|" + _LEAD + r"\p{L}+"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_QWEN2 = _WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_TEKKEN = _CASED_WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES

# By the values of `tokenizer.ggml.pre`.
_SPLITTERS = {
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3", "falcon3"),
        _Splitter((_LLAMA3,), ignore_merges=True, add_bos=True),
    ),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Splitter((_QWEN2,), nfc=True)),
    "tekken": _Splitter((_TEKKEN,), ignore_merges=True, add_bos=True),
    "smollm": _Splitter((r"\p{N}", _GPT2)),
    "gpt-2": _Splitter((_GPT2,)),
}

# Tokens whose ids give a vocabulary away, for files that do not name their splitter.
_LANDMARKS = {
    "llama-bpe": {128000: "<|begin_of_text|>", 128001: "<|end_of_text|>"},
    "qwen2": {151643: "<|endoftext|>", 151644: "<|im_start|>"},
    "smollm": {1: "<|im_start|>", 3: "<repo_name>", 16: "<empty_output>"},
}

# Finding merges takes the square of a token's length. Real tokens have up to 256 characters.
_MOST_TOKEN_CHARS = 4096

_NAMED_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


def from_metadata(
    metadata: Mapping[str, Any], *, pre_tokenizer: str | None = None
) -> Tokenizer | None:
    """None if the file has no vocabulary. `pre_tokenizer` overrides `tokenizer.ggml.pre`."""
    prefix = "tokenizer.ggml."
    keys = {key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)}
    if keys.get("model", "none") in ("none", "no_vocab"):
        return None
    with blaming("the GGUF file's vocabulary is damaged"):
        try:
            return _build(keys, pre_tokenizer, metadata.get("tokenizer.chat_template"))
        except KeyError as error:
            raise ModelError(f"the GGUF file lacks the key {prefix}{error.args[0]}") from error


def _build(keys: Mapping[str, Any], pre_tokenizer: str | None, template: str | None) -> Tokenizer:
    model, tokens = keys["model"], keys["tokens"]
    kinds = keys.get("token_type") or [_Kind.NORMAL] * len(tokens)
    if max(map(len, tokens), default=0) > _MOST_TOKEN_CHARS:
        raise ValueError(f"a token has more than {_MOST_TOKEN_CHARS} characters")
    if model == "gpt2":
        splitter = _splitter(pre_tokenizer or keys.get("pre"), tokens)
        backend = _byte_level(tokens, _stored_merges(keys), splitter)
        add_bos = keys.get("add_bos_token", splitter.add_bos)
    elif pre_tokenizer is not None:
        raise ModelError(f"pre_tokenizer is for byte-level vocabularies, and this one is {model!r}")
    elif model == "llama":
        merges = _merges_by_score(tokens, kinds, keys["scores"])
        backend = _sentencepiece(tokens, kinds, merges, keys.get("add_space_prefix", True))
        add_bos = keys.get("add_bos_token", True)
    elif model == "gemma4":
        backend = _sentencepiece(tokens, kinds, _stored_merges(keys), add_space=False)
        add_bos = True
    else:
        raise ModelError(f"tokenizer.ggml.model is {model!r}; only llama, gpt2 and gemma4 are read")

    backend.add_tokens(
        [
            AddedToken(token, normalized=False, special=kind != _Kind.USER_DEFINED)
            for token, kind in zip(tokens, kinds, strict=True)
            if kind in _ADDED_KINDS
        ]
    )
    ids = {name: keys.get(f"{key}_token_id", -1) for name, key in _NAMED_TOKENS.items()}
    named = {f"{name}_token": tokens[id_] for name, id_ in ids.items() if 0 <= id_ < len(tokens)}
    if add_bos and "bos_token" in named:
        backend.post_processor = processors.TemplateProcessing(
            single="BOS $A",
            special_tokens=[{"id": "BOS", "ids": [ids["bos"]], "tokens": [named["bos_token"]]}],
        )
    return Tokenizer(backend, named_tokens=named, chat_template=template)


def _splitter(name: str | None, tokens: Sequence[str]) -> _Splitter:
    way_out = f"pass pre_tokenizer= (--pre-tokenizer) with one of {', '.join(_SPLITTERS)}"
    if name in (None, "", "default"):
        for known, landmarks in _LANDMARKS.items():
            if all(id_ < len(tokens) and tokens[id_] == token for id_, token in landmarks.items()):
                return _SPLITTERS[known]
        raise ModelError(
            f"the GGUF file lacks tokenizer.ggml.pre and its vocabulary is unknown; {way_out}"
        )
    if name not in _SPLITTERS:
        raise ModelError(f"the pre-tokenizer {name!r} is not supported; if one fits, {way_out}")
    return _SPLITTERS[name]


def _stored_merges(keys: Mapping[str, Any]) -> list[tuple[str, str]]:
    # The search starts at 1 because the left piece may itself be a space.
    return [(merge[: (at := merge.index(" ", 1))], merge[at + 1 :]) for merge in keys["merges"]]


def _merges_by_score(
    tokens: Sequence[str], kinds: Sequence[int], scores: Sequence[float]
) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the token with the highest score."""
    normal = {
        token: score
        for token, kind, score in zip(tokens, kinds, scores, strict=True)
        if kind == _Kind.NORMAL
    }
    return [
        (token[:cut], token[cut:])
        for token in sorted(normal, key=normal.__getitem__, reverse=True)
        for cut in range(1, len(token))
        if token[:cut] in normal and token[cut:] in normal
    ]


def _vocab(tokens: Sequence[str]) -> dict[str, int]:
    return dict(zip(tokens, range(len(tokens)), strict=True))


def _byte_level(
    tokens: Sequence[str], merges: list[tuple[str, str]], splitter: _Splitter
) -> tokenizers.Tokenizer:
    model = models.BPE(_vocab(tokens), merges, ignore_merges=splitter.ignore_merges)
    backend = tokenizers.Tokenizer(model)
    if splitter.nfc:
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitter.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(
    tokens: Sequence[str], kinds: Sequence[int], merges: list[tuple[str, str]], add_space: bool
) -> tokenizers.Tokenizer:
    unknown = tokens[kinds.index(_Kind.UNKNOWN)] if _Kind.UNKNOWN in kinds else None
    model = models.BPE(_vocab(tokens), merges, unk_token=unknown, byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    encode: list[Any] = [normalizers.Replace(" ", "▁")]
    decode: list[Any] = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if add_space:
        encode.insert(0, normalizers.Prepend("▁"))
        decode.append(decoders.Strip(" ", 1, 0))
    backend.normalizer = normalizers.Sequence(encode)
    backend.decoder = decoders.Sequence(decode)
    return backend
