"""Command lines that `run` would take for a prompt, although they mean something else."""

import os
import re
from collections.abc import Sequence

import click

from citric_rs.sources.hub import ALIASES

MODEL_COMMANDS = ("list", "pull", "rm")
_OTHER_COMMANDS = ("run", "batch", "serve", "convert", "eval", "info", "check", "bench", "ids")
COMMANDS = (*_OTHER_COMMANDS, *MODEL_COMMANDS)

UNNAMED_RUN = "citric.unnamed_run"
"""In the context's `meta` if no command was named, with the arguments as they were typed."""

# Each word that may be typed as a command, and what it is here.
_MEANINGS = {name: name for name in (*_OTHER_COMMANDS, "help", "version")} | {
    "chat": "-i",
    "benchmark": "bench",
    "evaluate": "eval",
    "quantise": "convert",
    "quantize": "convert",
}
# These lie too near to everyday words for mere likeness to count.
_EXACT_MEANINGS = {name: name for name in MODEL_COMMANDS} | {
    "ls": "list",
    "download": "pull",
    "remove": "rm",
    "delete": "rm",
}
# One letter wrong in a word of four.
_LEAST_LIKENESS = 0.75

# `owner/repo`, which has a small letter where TCP/IP and 1/2 have none; and Ollama's `qwen3:4b`.
_MODEL_NAME = re.compile(r"(?=.*[a-z])((hf\.co/)?\w[\w.-]*/[\w.-]+(:\S+)?|[\w.-]+:[\d.]+[bm]\S*)")


def is_sentence(args: Sequence[str]) -> bool:
    """Whether a command's name only begins a prompt, as in `citric list three fruits`."""
    match args:
        case ["list", "models"] | ["list", "--json" | "-h" | "--help", *_]:
            return False
        case ["list", _, *_]:
            return True
        case ["pull" | "rm", word, after, *_]:
            return _is_plain_word(word) and not after.startswith("-")
        case _:
            return False


def refuse_command(words: Sequence[str]) -> None:
    """Raises if `words` are a mistyped or misplaced command with its arguments, and no sentence."""
    if not words or any(map(_is_plain_word, words[1:])):
        return
    if any(" " in word and not _exists(word) for word in words):
        return
    import difflib

    word = words[0].lower()
    begun = [it for it in _MEANINGS if len(word) > 2 and it.startswith(word)]
    meanings = _MEANINGS | _EXACT_MEANINGS
    swapped = [it for it in meanings if sorted(it) == sorted(word) and it[0] == word[0]]
    alike = difflib.get_close_matches(word, _MEANINGS, 1, _LEAST_LIKENESS)
    if meant := [*begun, *swapped, *alike]:
        raise click.UsageError(
            f"did you mean `citric {meanings[meant[0]]}`? A command comes before its flags. "
            f"To give this word to the model, type `citric run {words[0]}`"
        )


def refuse_model(words: Sequence[str]) -> None:
    """Raises if a prompt begins with a model, which is where other engines take one."""
    if words and _is_model(words[0], is_in_sentence=len(words) > 2):
        raise click.UsageError(
            f"{words[0]} looks like a model; choose one with -m, as in "
            f"`citric run -m {words[0]} PROMPT`. If it is a word of the prompt, "
            "put the whole prompt in quotes, or name the model with -m"
        )


def _is_plain_word(word: str) -> bool:
    return word.isalpha() and word not in ALIASES and not _exists(word)


def _is_model(word: str, *, is_in_sentence: bool) -> bool:
    is_model_file = word.endswith((".gguf", ".safetensors"))
    if _exists(word):
        return is_model_file or _exists(f"{word}/config.json")
    if word in ALIASES:
        return not is_in_sentence
    return bool(_MODEL_NAME.fullmatch(word)) or (is_model_file and " " not in word)


def _exists(name: str) -> bool:
    return os.path.exists(name)  # noqa: PTH110  Unlike pathlib, it accepts a name of any length.
