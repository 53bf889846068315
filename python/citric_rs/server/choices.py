"""One reply as a choice of a response, whole or in pieces."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from itertools import accumulate
from typing import Any, Protocol

from citric_rs import LLM, Chunk, Logprob, ToolCall
from citric_rs.detokenizer import Detokenizer
from citric_rs.reply import Reply, join

Json = dict[str, Any]

_POLL_SECONDS = 0.005
# JSON has no infinity, and this is what OpenAI writes.
_LEAST_LOGPROB = -9999.0


class Choice(Protocol):
    reply: Reply

    def chunks(self) -> AsyncIterator[Chunk]: ...

    def piece(self, chunk: Chunk) -> Json | None:
        """For a stream. None if the chunk says nothing."""

    def whole(self, chunks: Sequence[Chunk]) -> Json: ...


class ChatChoice:
    def __init__(self, llm: LLM, reply: Reply) -> None:
        self.reply, self._llm = reply, llm
        self._calls = 0
        self._has_begun = False

    def chunks(self) -> AsyncIterator[Chunk]:
        return self.reply.astream()

    def piece(self, chunk: Chunk) -> Json | None:
        delta: Json = {} if self._has_begun else {"role": "assistant", "content": ""}
        self._has_begun = True
        calls = [
            {"index": self._calls + index, **_call(it)} for index, it in enumerate(chunk.tool_calls)
        ]
        self._calls += len(calls)
        said = {"content": chunk.text, "reasoning_content": chunk.reasoning, "tool_calls": calls}
        delta |= {key: value for key, value in said.items() if value}
        if not (delta or chunk.logprobs or chunk.finish_reason):
            return None
        return {
            "delta": delta,
            "logprobs": self._logprobs(chunk.logprobs),
            "finish_reason": chunk.finish_reason,
        }

    def whole(self, chunks: Sequence[Chunk]) -> Json:
        reply = join(chunks)
        message: Json = {"role": "assistant", "content": reply.text, "refusal": None}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            message |= {
                "content": reply.text or None,
                "tool_calls": list(map(_call, reply.tool_calls)),
            }
        return {
            "message": message,
            "logprobs": self._logprobs(reply.logprobs),
            "finish_reason": reply.finish_reason,
        }

    def _logprobs(self, logprobs: Sequence[Logprob] | None) -> Json | None:
        def entry(token: int, logprob: float) -> Json:
            piece = self._llm.tokenizer.piece(token)
            return {
                "token": piece.decode(errors="replace"),
                "logprob": max(logprob, _LEAST_LOGPROB),
                "bytes": list(piece),
            }

        if logprobs is None:
            return None
        return {
            "content": [
                entry(it.token_id, it.logprob) | {"top_logprobs": [entry(*pair) for pair in it.top]}
                for it in logprobs
            ],
            "refusal": None,
        }


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}


class TextChoice:
    def __init__(
        self,
        llm: LLM,
        reply: Reply,
        prompt: str | Sequence[int],
        *,
        echo: bool,
        logprobs: int | None,
    ) -> None:
        self.reply, self._llm = reply, llm
        ids = reply.prompt_ids
        self._speller = Detokenizer(llm.tokenizer, after=ids)
        self._echoed = _spell_prompt(llm, ids, prompt) if echo else []
        # Offsets count from the start of the prompt's text, echoed or not.
        self._offset = len(prompt) if isinstance(prompt, str) and not echo else 0
        # The prefix cache has no log-probabilities, so the prompt is scored apart.
        is_scored = echo and logprobs is not None
        self._scoring = (
            llm.engine.score_endings(ids[:1], [ids[1:]], logprobs or 0) if is_scored else None
        )

    async def chunks(self) -> AsyncIterator[Chunk]:
        if self._echoed:
            ids, logprobs = list(self.reply.prompt_ids), None
            # Taken out of `self`, it is dropped, and so cancelled, when this generator is.
            scoring, self._scoring = self._scoring, None
            if scoring is not None:
                while (found := scoring.wait(0)) is None:
                    await asyncio.sleep(_POLL_SECONDS)
                logprobs = [Logprob(id_, *entry) for id_, entry in zip(ids[1:], found, strict=True)]
            yield Chunk("".join(self._echoed), ids, logprobs)
        async for chunk in self.reply.astream():
            yield chunk

    def piece(self, chunk: Chunk) -> Json | None:
        if not (chunk.text or chunk.logprobs is not None or chunk.finish_reason):
            return None
        return {
            "text": chunk.text,
            "logprobs": self._logprobs(chunk),
            "finish_reason": chunk.finish_reason,
        }

    def whole(self, chunks: Sequence[Chunk]) -> Json:
        parts = [part for part in map(self._logprobs, chunks) if part is not None]
        logprobs = (
            {key: [item for part in parts for item in part[key]] for key in parts[0]}
            if parts
            else None
        )
        return {
            "text": "".join(chunk.text for chunk in chunks),
            "logprobs": logprobs,
            "finish_reason": chunks[-1].finish_reason,
        }

    def _logprobs(self, chunk: Chunk) -> Json | None:
        """To be called once for each chunk, in order."""
        if chunk.logprobs is None:
            return None
        texts, self._echoed = self._echoed or list(map(self._speller.push, chunk.token_ids)), []
        *offsets, self._offset = accumulate(map(len, texts), initial=self._offset)
        # Nothing predicts a prompt's first token.
        unscored = [None] * (len(texts) - len(chunk.logprobs))
        scored = list(zip(texts[len(unscored) :], chunk.logprobs, strict=True))
        return {
            "tokens": texts,
            "token_logprobs": unscored + [max(it.logprob, _LEAST_LOGPROB) for _, it in scored],
            "top_logprobs": unscored + [self._alternatives(text, it) for text, it in scored],
            "text_offset": offsets,
        }

    def _alternatives(self, text: str, entry: Logprob) -> dict[str, float]:
        found: dict[str, float] = {}
        for token, logprob in [*entry.top, (entry.token_id, entry.logprob)]:
            spelled = (
                text
                if token == entry.token_id
                else self._llm.tokenizer.piece(token).decode(errors="replace")
            )
            found.setdefault(spelled, max(logprob, _LEAST_LOGPROB))
        return found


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
