"""The tokens of the choices that may follow a prompt."""

from collections.abc import Sequence
from typing import NamedTuple

from citric_rs.text.tokenizer import Tokenizer

# A choice can change how a prompt's last word is cut, so this much is tokenized again with each.
_TAIL_CHARS = 128
# The tail stands for the whole prompt if this many tokens before any change are the prompt's own.
_AGREEING_TOKENS = 4


class Question(NamedTuple):
    context: Sequence[int]
    endings: list[list[int]]


def after_text(
    tokenizer: Tokenizer, prompt: str, prompt_ids: list[int], choices: Sequence[str]
) -> Question:
    """The tokens of each `prompt + choice`, parted where they first differ from the prompt's."""
    tail = prompt[-_TAIL_CHARS:]
    alone, *joined = (tokenizer.encode(tail + it, False) for it in ("", *choices))
    shared = shared_length([alone, *joined])
    checked = alone[max(shared - _AGREEING_TOKENS, 0) :]
    if shared > _AGREEING_TOKENS and prompt_ids[-len(checked) :] == checked:
        context = prompt_ids[: len(prompt_ids) - len(alone) + shared]
    else:
        joined = [tokenizer.encode_prompt(prompt + choice) for choice in choices]
        shared = shared_length([prompt_ids, *joined])
        context = prompt_ids[:shared]
    return Question(context, [ids[shared:] for ids in joined])


def after_ids(tokenizer: Tokenizer, choice: str) -> list[int]:
    """Without the space that SentencePiece puts before a text of its own."""
    ids = tokenizer.encode(choice, False)
    if b"".join(map(tokenizer.piece, ids)) != b" " + choice.encode():
        return ids
    return tokenizer.encode("\n" + choice, False)[len(tokenizer.encode("\n", False)) :]


def as_reply(tokenizer: Tokenizer, choice: str, end_token: int) -> list[int]:
    """As any message's content, it spells no control token."""
    return [*tokenizer.encode(tokenizer.escape(choice), False), end_token]


def shared_length(texts: Sequence[list[int]]) -> int:
    """How many leading tokens all have in common."""
    columns = enumerate(zip(*texts, strict=False))
    return next((at for at, ids in columns if len(set(ids)) > 1), min(map(len, texts)))
