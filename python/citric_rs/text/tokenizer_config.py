"""What the files beside a folder's vocabulary say: named tokens, added tokens and templates."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken

from citric_rs.support.side_files import read_json, read_text

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read(folder: Path) -> dict[str, Any]:
    """`tokenizer_config.json`, merged with the older files as `transformers` merges them."""
    config = read_json(folder / "tokenizer_config.json")
    special = read_json(folder / "special_tokens_map.json")
    if "added_tokens_decoder" in config:
        return special | config
    older = read_json(folder / "added_tokens.json")
    added = {str(id_): {"content": token} for token, id_ in older.items()}
    return config | special | {"added_tokens_decoder": added}


def named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """`bos_token`, `eos_token` and the like."""
    extra = config.get("extra_special_tokens")
    entries = {**config, **(extra if isinstance(extra, dict) else {})}
    spellings = {name: _entry(it).get("content") for name, it in entries.items()}
    return {
        name: spelling
        for name, spelling in spellings.items()
        if name.endswith("_token") and isinstance(spelling, str)
    }


def add_tokens(
    backend: tokenizers.Tokenizer, config: Mapping[str, Any], vocab_size: int | None
) -> None:
    """Adds the tokens that the config lists or names. A named one is a control token.

    New tokens take the next ids, as in `transformers`. None is added beyond the model's
    `vocab_size`, since the model could not read it.
    """
    present = {
        token.content: {flag: getattr(token, flag) for flag in _FLAGS}
        for token in backend.get_added_tokens_decoder().values()
    }
    listed = sorted((config.get("added_tokens_decoder") or {}).items(), key=lambda it: int(it[0]))
    wanted = {
        entry["content"]: present.get(entry["content"], {}) | _flags(entry) for _, entry in listed
    }
    named = named_tokens(config)
    for entry in [*(config.get(name, named[name]) for name in named), *_further_entries(config)]:
        spelling = _entry(entry).get("content")
        # Some fine-tunes pad with a character such as "!", which has to stay text.
        if isinstance(spelling, str) and len(spelling) > 1:
            flags = wanted.get(spelling, present.get(spelling, _flags(_entry(entry))))
            wanted[spelling] = flags | {"special": True}

    changed = {token: flags for token, flags in wanted.items() if flags != present.get(token)}
    new = [token for token in changed if backend.token_to_id(token) is None]
    if new and vocab_size is not None:
        for token in new[max(vocab_size - backend.get_vocab_size(), 0) :]:
            del changed[token]
    if changed:
        backend.add_tokens([AddedToken(token, **flags) for token, flags in changed.items()])


def templates(folder: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    """The chat templates by name. The usual one is `default`."""
    stored = read_json(folder / "chat_template.json").get("chat_template")
    stored = stored or config.get("chat_template")
    if isinstance(stored, list):
        stored = {it.get("name"): it.get("template") for it in stored if isinstance(it, dict)}
    named = stored if isinstance(stored, dict) else {"default": stored}
    files = {
        "default": read_text(folder / "chat_template.jinja"),
        "tool_use": read_text(folder / "additional_chat_templates" / "tool_use.jinja"),
    }
    # A template's file replaces all that the config holds.
    return files if files["default"] else named | {k: v for k, v in files.items() if v}


def _entry(value: Any) -> Mapping[str, Any]:
    """A token is written as its spelling, or as an object with that and its flags."""
    return value if isinstance(value, dict) else {"content": value}


def _flags(entry: Mapping[str, Any]) -> dict[str, Any]:
    return {flag: entry[flag] for flag in _FLAGS if flag in entry}


def _further_entries(config: Mapping[str, Any]) -> list[Any]:
    lists = (config.get(key) for key in ("additional_special_tokens", "extra_special_tokens"))
    return [entry for entries in lists if isinstance(entries, list) for entry in entries]
