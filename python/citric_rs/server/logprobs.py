"""Log-probabilities in the shapes of the two endpoints, and the echo of a prompt."""

import asyncio
from collections.abc import Sequence
from itertools import accumulate

from citric_rs import LLM, Logprob
from citric_rs.server.encoding import EncodedList, Json
from citric_rs.text.detokenizer import Detokenizer

Columns = dict[str, EncodedList]
"""The lists of a choice's `logprobs`, each with an item for every token."""

_POLL_SECONDS = 0.005
# JSON has no infinity, and this is what OpenAI writes.
_LEAST_LOGPROB = -9999.0


def chat_columns(llm: LLM, logprobs: Sequence[Logprob]) -> Columns:
    def entry(token: int, logprob: float) -> Json:
        piece = llm.tokenizer.piece(token)
        return {
            "token": piece.decode(errors="replace"),
            "logprob": max(logprob, _LEAST_LOGPROB),
            "bytes": list(piece),
        }

    content = [
        entry(it.token_id, it.logprob) | {"top_logprobs": [entry(*pair) for pair in it.top]}
        for it in logprobs
    ]
    return {"content": EncodedList.of(content)}


def text_columns(
    llm: LLM, texts: Sequence[str], logprobs: Sequence[Logprob], offset: int
) -> Columns:
    """`texts` has each token's share of the text, which begins at `offset`."""

    def alternatives(text: str, entry: Logprob) -> dict[str, float]:
        found: dict[str, float] = {}
        for token, logprob in [*entry.top, (entry.token_id, entry.logprob)]:
            is_chosen = token == entry.token_id
            spelled = text if is_chosen else llm.tokenizer.piece(token).decode(errors="replace")
            found.setdefault(spelled, max(logprob, _LEAST_LOGPROB))
        return found

    # Nothing predicts a prompt's first token.
    unscored = [None] * (len(texts) - len(logprobs))
    columns: dict[str, Sequence[object]] = {
        "tokens": texts,
        "token_logprobs": [*unscored, *(max(it.logprob, _LEAST_LOGPROB) for it in logprobs)],
        "top_logprobs": [*unscored, *map(alternatives, texts[len(unscored) :], logprobs)],
        "text_offset": list(accumulate(map(len, texts), initial=offset))[:-1],
    }
    return {name: EncodedList.of(items) for name, items in columns.items()}


class Echo:
    """A prompt as its choices repeat it. It is spelled, scored and encoded once for them all."""

    def __init__(
        self, llm: LLM, ids: Sequence[int], prompt: str | Sequence[int], alternatives: int | None
    ) -> None:
        self._llm, self._ids = llm, ids
        self._texts = _spell_prompt(llm, ids, prompt)
        self.text = "".join(self._texts)
        self.columns: Columns | None = None
        """Set by `finish_scoring`, if log-probabilities are wanted."""
        # The prefix cache has no log-probabilities, so the prompt is scored apart.
        self._scoring = (
            None
            if alternatives is None
            else llm.engine.score_endings(ids[:1], [ids[1:]], alternatives)
        )

    async def finish_scoring(self) -> None:
        while not await asyncio.to_thread(self._encode_if_scored):
            await asyncio.sleep(_POLL_SECONDS)

    def cancel(self) -> None:
        """The engine gives up a scoring that no one holds."""
        self._scoring = None

    def _encode_if_scored(self) -> bool:
        if (scoring := self._scoring) is None:
            return True
        if (found := scoring.wait(0)) is None:
            return False
        logprobs = [Logprob(id_, *entry) for id_, entry in zip(self._ids[1:], found, strict=True)]
        self.columns, self._scoring = text_columns(self._llm, self._texts, logprobs, 0), None
        return True


def _spell_prompt(llm: LLM, ids: Sequence[int], prompt: str | Sequence[int]) -> list[str]:
    """Each token's share of the text. A BOS that the client did not write has none."""
    bos = llm.tokenizer.bos
    added = int(
        isinstance(prompt, str)
        and ids[0] == bos
        and not prompt.startswith(llm.detokenize([bos], False))
    )
    speller = Detokenizer(llm.tokenizer, skip_control=False)
    texts = [""] * added + list(map(speller.push, ids[added:]))
    texts[-1] += speller.finish()
    return texts
