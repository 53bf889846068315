"""Builds the `tokenizers` library's tokenizers from bare vocabularies."""

import re
from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from citric_rs import _core
from citric_rs.text.splitters import Splitter

Merges = list[tuple[str, str]]


class Kind(IntEnum):
    """A token's type, as SentencePiece and GGUF number them."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5


ADDED_KINDS = frozenset((Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED))
"""Tokens of these types are found in a text before it is cut into words."""

# Converters often give control tokens another type, so these are told by their spelling: the end
# tokens, a code model's marks for filling in the middle, and the likes of `<|user|>` and `<turn|>`.
# `</s>` is not among them, since Gemma and Qwen have it as an HTML tag.
_CONTROL_SPELLINGS = frozenset(_core.Checkpoint.END_TOKENS) - {"</s>"} | {
    *("<bos>", "<start_of_turn>", "<reponame>", "<REPO>", "<PAD>", "[PAD]"),
    *(f"{space}<{part}>" for space in ("", "▁") for part in ("PRE", "SUF", "MID")),
}
_CONTROL_SHAPE = re.compile(
    r'<[|｜][\w▁:"]+[|｜]?>|<\w+\|>|<fim[-_](prefix|suffix|middle|pad|repo)>'
)

# Finding merges takes the square of a token's length. Real tokens have up to 512 characters.
_MOST_TOKEN_CHARS = 4096


def is_spelled_as_control(token: str) -> bool:
    return token in _CONTROL_SPELLINGS or (
        token[-1:] == ">" and _CONTROL_SHAPE.fullmatch(token) is not None
    )


def byte_level(vocab: dict[str, int], merges: Merges, splitter: Splitter) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges, ignore_merges=splitter.ignore_merges))
    if splitter.nfc:
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitter.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def sentencepiece(model: models.Model, *, add_space: bool) -> tokenizers.Tokenizer:
    """With `add_space`, each run of text between control tokens gets a space before it."""
    backend = tokenizers.Tokenizer(model)
    encode: list[Any] = [normalizers.Replace(" ", "▁")]
    decode: list[Any] = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if add_space:
        encode.insert(0, normalizers.Prepend("▁"))
        decode.append(decoders.Strip(" ", 1, 0))
    backend.normalizer = normalizers.Sequence(encode)
    backend.decoder = decoders.Sequence(decode)
    return backend


def merges_by_score(scores: Mapping[str, float]) -> Merges:
    """SentencePiece joins whichever neighbours make the token with the highest score."""
    return [
        (token[:cut], token[cut:])
        for token in sorted(scores, key=scores.__getitem__, reverse=True)
        for cut in range(1, len(token))
        if token[:cut] in scores and token[cut:] in scores
    ]


def check_lengths(tokens: Iterable[str]) -> None:
    if max(map(len, tokens), default=0) > _MOST_TOKEN_CHARS:
        raise ValueError(f"a token has more than {_MOST_TOKEN_CHARS} characters")
