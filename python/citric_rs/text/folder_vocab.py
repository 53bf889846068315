"""Builds a tokenizer from the files in a model's folder."""

import codecs
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from citric_rs.text import tokenizer_config
from citric_rs.text.tokenizer import Tokenizer, blaming


def from_folder(
    folder: Path, *, bos: int | None = None, vocab_size: int | None = None
) -> Tokenizer | None:
    """Reads a folder's vocabulary and the files beside it. None if it has no vocabulary."""
    names = ("tokenizer.json", "tokenizer.model", "merges.txt")
    file = next((folder / name for name in names if (folder / name).is_file()), None)
    if file is None:
        return None
    config = tokenizer_config.read(folder)
    with blaming(f"cannot read {file}"):
        backend, defaults = _read_vocabulary(file, config)
    config = defaults | config
    with blaming(f"cannot add the tokens that {folder / 'tokenizer_config.json'} lists"):
        tokenizer_config.add_tokens(backend, config, vocab_size)

    named_tokens = tokenizer_config.named_tokens(config)
    if bos is None and config.get("add_bos_token") and "bos_token" in named_tokens:
        bos = backend.token_to_id(named_tokens["bos_token"])
    templates = tokenizer_config.templates(folder, config)
    with blaming(f"cannot use {file}"):
        return Tokenizer(
            backend,
            bos=bos,
            named_tokens=named_tokens,
            chat_template=templates.get("default"),
            tool_template=templates.get("tool_use"),
        )


def _read_vocabulary(
    file: Path, config: Mapping[str, Any]
) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """Also gives defaults for the config."""
    if file.name == "tokenizer.json":
        # As a str, Gemma's 30 MB would take five times that while they are parsed.
        with (
            blaming(f"cannot read {file}, which must be JSON in UTF-8"),
            codecs.EncodedFile(file.open("rb"), "utf-8", "utf-8-sig") as recoded,
        ):
            return tokenizers.Tokenizer.from_buffer(recoded.read()), {}
    from citric_rs.text import older_vocab

    if file.name == "tokenizer.model":
        return older_vocab.from_sentencepiece(file, config)
    return older_vocab.from_merges(file, config), {}
