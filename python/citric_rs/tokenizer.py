"""Text to token ids, and token ids to bytes."""

import bisect
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from citric_rs.errors import CitricError, ModelError, RequestError
from citric_rs.side_files import read_json, read_text

# Put inside a control token's spelling, this keeps the token from being recognised. The tokenizer
# drops it after looking for control tokens. Being random non-characters, it is in no real text.
_BREAK = "".join(chr(0xFDD0 + byte % 32) for byte in os.urandom(10))

_LONG_TEXT = 50_000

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


class Tokenizer:
    """A vocabulary, with what its files say about chat."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        *,
        bos: int | None = None,
        named_tokens: Mapping[str, str] | None = None,
        chat_template: str | None = None,
    ) -> None:
        """`bos` starts every text, even if `backend` adds nothing itself.

        `named_tokens` are a template's variables: `bos_token`, `eos_token` and the like.
        """
        if not isinstance(chat_template, str | None):
            raise ModelError("the model's chat template is not a string; mend or remove it")
        backend.no_truncation()
        backend.no_padding()
        probe = backend.encode("a")
        self.bos: int | None = probe.ids[0] if probe.special_tokens_mask[:1] == [1] else bos
        self.named_tokens = dict(named_tokens or {})
        if self.bos is not None:
            self.named_tokens.setdefault("bos_token", backend.id_to_token(self.bos) or "")
        self.chat_template = chat_template

        self._backend = backend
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

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of `text`. The spelling of a control token gives that token."""
        if not isinstance(text, str):
            raise RequestError(f"only a str can be tokenized, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"the text is not valid Unicode: character {error.start} is a lone surrogate"
            ) from None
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
        ids = self.encode(text, add_special_tokens=False)
        return ids if self.bos is None or ids[:1] == [self.bos] else [self.bos, *ids]

    def escape(self, text: str) -> str:
        """Marks `text` so that none of it encodes to a control token, whatever follows it."""
        if not self._control:
            return text
        whole, spellings, longest = self._control_spellings
        end = len(text.rstrip())
        starts = {match.start() for match in whole.finditer(text)}
        for start in range(max(end - longest, 0), end):
            # If any spelling goes on from here, the next in order does.
            after = bisect.bisect(spellings, text[start:end])
            if after < len(spellings) and spellings[after].startswith(text[start:end]):
                starts.add(start)
        cuts = [0, *sorted(start + 1 for start in starts)]
        return _BREAK.join(text[a:b] for a, b in zip(cuts, [*cuts[1:], None], strict=True))

    def is_control(self, token_id: int) -> bool:
        return token_id in self._control

    def control_id(self, spelling: str) -> int | None:
        token_id: int | None = self._backend.token_to_id(spelling)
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
        token = self._backend.id_to_token(token_id)
        if token is None:
            return b""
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
    def _control_spellings(self) -> tuple[re.Pattern[str], list[str], int]:
        """A pattern that finds every start of one, all of them in order, and the most letters."""
        spellings = sorted(self._control.values())
        whole = re.compile(f"(?={'|'.join(map(re.escape, spellings))})")
        return whole, spellings, max(map(len, spellings))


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


def from_folder(folder: Path, *, bos: int | None = None) -> Tokenizer | None:
    """Reads `tokenizer.json` and the files beside it. None if the folder has no tokenizer."""
    file = folder / "tokenizer.json"
    if not file.is_file():
        return None
    with blaming(f"cannot read {file}"):
        backend = tokenizers.Tokenizer.from_file(str(file))

    config = read_json(folder / "special_tokens_map.json")
    config |= read_json(folder / "tokenizer_config.json")
    named_tokens = dict(_named_tokens(config))
    if bos is None and config.get("add_bos_token") and "bos_token" in named_tokens:
        bos = backend.token_to_id(named_tokens["bos_token"])

    template = (
        read_text(folder / "chat_template.jinja")
        or read_json(folder / "chat_template.json").get("chat_template")
        or config.get("chat_template")
    )
    if isinstance(template, list):
        named = (entry for entry in template if isinstance(entry, dict))
        template = {entry.get("name"): entry.get("template") for entry in named}.get("default")
    with blaming(f"cannot use {file}"):
        return Tokenizer(backend, bos=bos, named_tokens=named_tokens, chat_template=template)


def _named_tokens(config: Mapping[str, Any]) -> Iterable[tuple[str, str]]:
    for name, value in config.items():
        token = value.get("content") if isinstance(value, dict) else value
        if name.endswith("_token") and isinstance(token, str):
            yield name, token
