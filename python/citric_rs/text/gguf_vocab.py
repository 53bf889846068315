"""Builds a tokenizer from the vocabulary inside a GGUF file."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tokenizers import AddedToken, models, processors

from citric_rs.errors import ModelError
from citric_rs.text import backends, splitters
from citric_rs.text.backends import ADDED_KINDS, Kind
from citric_rs.text.tokenizer import Tokenizer, blaming

# Tokens whose ids give a vocabulary away, for files that do not name their splitter.
_LANDMARKS = {
    "llama-bpe": {128000: "<|begin_of_text|>", 128001: "<|end_of_text|>"},
    "qwen2": {151643: "<|endoftext|>", 151644: "<|im_start|>"},
    "smollm": {1: "<|im_start|>", 3: "<repo_name>", 16: "<empty_output>"},
}

_PHI3 = re.compile("phi-?3", re.IGNORECASE)

_NAMED_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SENTENCEPIECE_IDS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def from_metadata(
    metadata: Mapping[str, Any], *, pre_tokenizer: str | None = None
) -> Tokenizer | None:
    """None if the file has no vocabulary. `pre_tokenizer` overrides `tokenizer.ggml.pre`."""
    prefix = "tokenizer.ggml."
    keys = {key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)}
    if keys.get("model", "none") in ("none", "no_vocab"):
        return None
    if keys["model"] == "llama":
        keys = _SENTENCEPIECE_IDS | keys
    with blaming("the GGUF file's vocabulary is damaged"):
        try:
            return _build(keys, pre_tokenizer, metadata)
        except KeyError as error:
            raise ModelError(f"the GGUF file lacks the key {prefix}{error.args[0]}") from error


def _build(
    keys: Mapping[str, Any], pre_tokenizer: str | None, metadata: Mapping[str, Any]
) -> Tokenizer:
    model, tokens = keys["model"], keys["tokens"]
    backends.check_lengths(tokens)
    ids = {name: keys.get(f"{key}_token_id", -1) for name, key in _NAMED_TOKENS.items()}
    named = {f"{name}_token": tokens[id_] for name, id_ in ids.items() if 0 <= id_ < len(tokens)}
    kinds = _kinds(tokens, keys.get("token_type"), named)
    added = {tokens[id_]: id_ for id_, kind in enumerate(kinds) if kind in ADDED_KINDS}
    # Of the ids that share a spelling, text gives an added token's, or else the last.
    vocab = dict(zip(tokens, range(len(tokens)), strict=True)) | added

    if model == "gpt2":
        splitter = _splitter(pre_tokenizer or keys.get("pre"), tokens)
        splitter = replace(splitter, nfc=keys.get("normalizer.nfc", splitter.nfc))
        backend = backends.byte_level(vocab, _stored_merges(keys), splitter)
        add_bos = keys.get("add_bos_token", splitter.add_bos)
    elif pre_tokenizer is not None:
        raise ModelError(f"pre_tokenizer is for byte-level vocabularies, and this one is {model!r}")
    elif model in ("llama", "gemma4"):
        is_gemma4 = model == "gemma4"
        merges = _stored_merges(keys) if is_gemma4 else _scored_merges(keys, kinds)
        unknown = tokens[kinds.index(Kind.UNKNOWN)] if Kind.UNKNOWN in kinds else None
        backend = backends.sentencepiece(
            models.BPE(vocab, merges, unk_token=unknown, byte_fallback=True),
            add_space=not is_gemma4 and keys.get("add_space_prefix", True),
        )
        add_bos = is_gemma4 or keys.get("add_bos_token", True)
    else:
        raise ModelError(f"tokenizer.ggml.model is {model!r}; only llama, gpt2 and gemma4 are read")

    # Phi-3's tokens swallow the white space after them, which only the model's name tells.
    is_phi3 = _PHI3.search(str(metadata.get("general.name"))) is not None
    backend.add_tokens(
        [
            AddedToken(
                token,
                normalized=False,
                special=kinds[id_] != Kind.USER_DEFINED,
                rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, id_ in added.items()
        ]
    )
    if add_bos and "bos_token" in named:
        backend.post_processor = processors.TemplateProcessing(
            single="BOS $A",
            special_tokens=[{"id": "BOS", "ids": [ids["bos"]], "tokens": [named["bos_token"]]}],
        )
    return Tokenizer(
        backend,
        named_tokens=named,
        chat_template=metadata.get("tokenizer.chat_template"),
        tool_template=metadata.get("tokenizer.chat_template.tool_use"),
        aliases=_aliases(tokens, kinds, vocab),
    )


def _kinds(
    tokens: Sequence[str], stored: Sequence[int] | None, named: Mapping[str, str]
) -> list[int]:
    """Each token's type, put right where the file has a control token as something else."""
    bos_and_eos = {"<s>", "</s>"}.intersection(named.values())
    return [
        Kind.CONTROL if token in bos_and_eos or backends.is_spelled_as_control(token) else kind
        for token, kind in zip(tokens, stored or [Kind.NORMAL] * len(tokens), strict=True)
    ]


def _aliases(
    tokens: Sequence[str], kinds: Sequence[int], vocab: Mapping[str, int]
) -> dict[int, int | None]:
    """See `Tokenizer`. Unused tokens, such as `[PAD151700]`, only fill up the vocabulary."""
    aliases: dict[int, int | None] = {}
    if len(vocab) < len(tokens):
        aliases |= {id_: vocab[token] for id_, token in enumerate(tokens) if vocab[token] != id_}
    if Kind.UNUSED in kinds:
        aliases |= {id_: None for id_, kind in enumerate(kinds) if kind == Kind.UNUSED}
    return aliases


def _splitter(name: str | None, tokens: Sequence[str]) -> splitters.Splitter:
    way_out = f"pass pre_tokenizer= (--pre-tokenizer) with one of {', '.join(splitters.BY_NAME)}"
    if name in (None, "", "default"):
        for known, landmarks in _LANDMARKS.items():
            if all(id_ < len(tokens) and tokens[id_] == token for id_, token in landmarks.items()):
                return splitters.BY_NAME[known]
        raise ModelError(
            f"the GGUF file lacks tokenizer.ggml.pre and its vocabulary is unknown; {way_out}"
        )
    if name not in splitters.BY_NAME:
        raise ModelError(f"the pre-tokenizer {name!r} is not supported; if one fits, {way_out}")
    return splitters.BY_NAME[name]


def _stored_merges(keys: Mapping[str, Any]) -> backends.Merges:
    # The search starts at 1 because the left piece may itself be a space.
    return [(merge[: (at := merge.index(" ", 1))], merge[at + 1 :]) for merge in keys["merges"]]


def _scored_merges(keys: Mapping[str, Any], kinds: Sequence[int]) -> backends.Merges:
    rows = zip(keys["tokens"], kinds, keys["scores"], strict=True)
    normal = Kind.NORMAL
    return backends.merges_by_score({token: score for token, kind, score in rows if kind == normal})
