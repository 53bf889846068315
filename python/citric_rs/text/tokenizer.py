"""Text to token ids, and token ids to bytes."""

import copy
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, NamedTuple

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from citric_rs.errors import CitricError, ContextOverflowError, ModelError, RequestError
from citric_rs.text.prefixes import is_start_of_any, longest_of

# Put inside a control token's spelling, this keeps the token from being recognised. The tokenizer
# drops it after looking for control tokens. Being random non-characters, it is in no real text.
_BREAK = "".join(chr(0xFDD0 + byte % 32) for byte in os.urandom(10))

_LONG_TEXT = 50_000

# A long prompt is first measured in slices of this many characters.
_SLICE = 16_384

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies spell visible Latin-1 bytes as themselves, and the rest from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_CHAR = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))
}


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """`tokenizers` raises plain `Exception`, and its panics do not even derive from that."""
    try:
        yield
    except BaseException as error:
        is_failure = isinstance(error, Exception) or type(error).__name__ == "PanicException"
        if isinstance(error, CitricError) or not is_failure:
            raise
        raise ModelError(f"{culprit}: {error}; download the model again") from error


class _Spellings(NamedTuple):
    """Those of the control tokens, ready for searching."""

    ids: dict[str, int]
    in_order: list[str]
    most_chars: int
    whole: re.Pattern[str]
    start: re.Pattern[str]
    """Matches nothing, wherever one starts: also within another."""
    first_char: re.Pattern[str]


class Tokenizer:
    """A vocabulary, with what its files say about chat."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        *,
        bos: int | None = None,
        named_tokens: Mapping[str, str] | None = None,
        chat_template: str | None = None,
        tool_template: str | None = None,
        aliases: Mapping[int, int | None] | None = None,
    ) -> None:
        """`bos` starts every text, even if `backend` adds nothing itself.

        `named_tokens` are a template's variables: `bos_token`, `eos_token` and the like.
        `tool_template` replaces `chat_template` in chats with tools. `aliases` are ids that decode
        as another id does, or for None to nothing.
        """
        if not all(isinstance(it, str | None) for it in (chat_template, tool_template)):
            raise ModelError("the model's chat template is not a string; mend or remove it")
        backend.no_truncation()
        backend.no_padding()
        probe = backend.encode("a")
        self.bos: int | None = probe.ids[0] if probe.special_tokens_mask[:1] == [1] else bos
        self.named_tokens = dict(named_tokens or {})
        if self.bos is not None:
            self.named_tokens.setdefault("bos_token", backend.id_to_token(self.bos) or "")
        self.chat_template = chat_template
        self.tool_template = tool_template

        self._backend = backend
        self._aliases = aliases or {}
        self._context: int | None = None
        self._added = backend.get_added_tokens_decoder()
        self._control = {id_: token.content for id_, token in self._added.items() if token.special}
        decoder = backend.decoder.__getstate__() if backend.decoder else b""
        self._byte_level = b'"ByteLevel"' in decoder
        self._byte_fallback = b'"ByteFallback"' in decoder
        self._adds_space = not self._byte_level and (
            b'"Strip"' in decoder or (b'"Metaspace"' in decoder and b'"never"' not in decoder)
        )
        self._pieces: dict[int, bytes] = {}
        _drop_breaks(backend, late=any(self._added[id_].normalized for id_ in self._control))

    def __contains__(self, token: str) -> bool:
        return self._backend.token_to_id(token) is not None

    def token_id(self, token: str) -> int | None:
        # The library cannot even be asked for a lone surrogate.
        token_id: int | None = None
        with suppress(UnicodeError):
            token_id = self._backend.token_to_id(token)
        return token_id

    def within(self, context: int) -> "Tokenizer":
        """The same tokenizer, but `encode_prompt` refuses a text far beyond `context` tokens."""
        limited = copy.copy(self)
        limited._context = context
        return limited

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of `text`. The spelling of a control token gives that token."""
        _check_text(text)
        with blaming("the model's tokenizer fails on this text"):
            if len(text) > _LONG_TEXT:  # Only the call for batches lets other threads run.
                (encoding,) = self._backend.encode_batch_fast(
                    [text], add_special_tokens=add_special_tokens
                )
            else:
                encoding = self._backend.encode(text, add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        if add_special_tokens and self.bos is not None and ids[:1] != [self.bos]:
            ids.insert(0, self.bos)
        return ids

    def encode_prompt(self, text: str) -> list[int]:
        """As `encode`, with one BOS whether or not `text` spells it, and nothing at the end."""
        if self._context is not None and len(text) > max(self._context, _SLICE):
            self._refuse_far_too_long(text, self._context)
        ids = self.encode(text, add_special_tokens=False)
        return ids if self.bos is None or ids[:1] == [self.bos] else [self.bos, *ids]

    def _refuse_far_too_long(self, text: str, context: int) -> None:
        """Counts tokens slice by slice, so that the work depends on `context` and not on `text`.

        A cut adds a few tokens at most, which twice the context leaves ample room for.
        """
        _check_text(text)
        # Such a token swallows any amount of white space beside it.
        swallows = any(token.lstrip or token.rstrip for token in self._added.values())
        count = 0
        for start in range(0, len(text), _SLICE):
            piece = text[start : start + _SLICE]
            count += len(self.encode(piece.strip() if swallows else piece, False))
            if count > 2 * context + _SLICE // 64:
                estimate = count * len(text) // (start + len(piece))
                raise ContextOverflowError(
                    f"the prompt is too long: it has about {estimate} tokens, but the context "
                    f"holds {context}; shorten it, or load the model with a larger context"
                )

    def escape(self, text: str) -> str:
        """Marks `text` so that none of it encodes to a control token, whatever follows it."""
        if not self._control:
            return text
        spellings, end = self._spellings, len(text.rstrip())
        starts = {match.start() for match in spellings.start.finditer(text)}
        for match in spellings.first_char.finditer(text, end - spellings.most_chars, end):
            if is_start_of_any(text[match.start() : end], spellings.in_order):
                starts.add(match.start())
        cuts = [0, *sorted(start + 1 for start in starts)]
        return _BREAK.join(text[a:b] for a, b in zip(cuts, [*cuts[1:], None], strict=True))

    def replace_control(self, text: str, replacement: Callable[[int], str]) -> str:
        """`text`, with each control token's spelling replaced by what its id gives."""
        if not self._control:
            return text
        spellings = self._spellings
        return spellings.whole.sub(lambda match: replacement(spellings.ids[match[0]]), text)

    def is_control(self, token_id: int) -> bool:
        return self._aliases.get(token_id, token_id) in self._control

    def control_id(self, spelling: str) -> int | None:
        token_id = self.token_id(spelling)
        return token_id if token_id in self._control else None

    def piece(self, token_id: int) -> bytes:
        """A token's bytes within a text. The rows that pad a model's vocabulary have none."""
        piece = self._pieces.get(token_id)
        if piece is None:
            piece = self._pieces[token_id] = self.spell(token_id)
        return piece

    def first_piece(self, token_id: int) -> bytes:
        """A token's bytes at the start of a text, where SentencePiece drops the space it added."""
        piece = self.piece(token_id)
        return piece.removeprefix(b" ") if self._adds_space else piece

    def spell(self, token_id: int) -> bytes:
        """As `piece`, without remembering it."""
        alias = self._aliases.get(token_id, token_id)
        if alias is None or (token := self._backend.id_to_token(alias)) is None:
            return b""
        token_id = alias
        if self._byte_level:
            if token_id in self._added or not all(char in _BYTE_OF_CHAR for char in token):
                return str(token).encode()
            return bytes(_BYTE_OF_CHAR[char] for char in token)
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        # Decoders treat a first token specially, so see what a second copy adds.
        return self._decode([token_id] * 2)[len(self._decode([token_id])) :].encode()

    def _decode(self, token_ids: list[int]) -> str:
        return str(self._backend.decode(token_ids, skip_special_tokens=False))

    @cached_property
    def _spellings(self) -> _Spellings:
        spellings = sorted(set(self._control.values()))
        pattern, first_chars = longest_of(spellings), {spelling[0] for spelling in spellings}
        return _Spellings(
            ids={spelling: id_ for id_, spelling in self._control.items()},
            in_order=spellings,
            most_chars=max(map(len, spellings)),
            whole=re.compile(pattern),
            start=re.compile(f"(?={pattern})"),
            first_char=re.compile(f"[{re.escape(''.join(first_chars))}]"),
        )


def restore_escapes(text: str) -> str:
    """A template that prints a list or a dict spells out the marks of `Tokenizer.escape` in it."""
    return text.replace(ascii(_BREAK)[1:-1], _BREAK)


def _check_text(text: str) -> None:
    if not isinstance(text, str):
        raise RequestError(f"only a str can be tokenized, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"the text is not valid Unicode: character {error.start} is a lone surrogate"
        ) from None


def _drop_breaks(backend: tokenizers.Tokenizer, *, late: bool) -> None:
    """Has `backend` remove `_BREAK`; `late` is for control tokens matched after normalisation."""
    if late:
        split = pre_tokenizers.Split(_BREAK, behavior="removed")
        backend.pre_tokenizer = pre_tokenizers.Sequence(_present(split, backend.pre_tokenizer))
    else:
        replace = normalizers.Replace(_BREAK, "")
        backend.normalizer = normalizers.Sequence(_present(replace, backend.normalizer))


def _present(*steps: Any) -> list[Any]:
    return [step for step in steps if step is not None]
