"""One reply as a choice of a response, whole or in pieces."""

import json
from typing import Any

from citric_rs import LLM, Chunk, ToolCall
from citric_rs.replies.reply import Reply
from citric_rs.server.encoding import EncodedList, Json
from citric_rs.server.logprobs import Columns, Echo, chat_columns, text_columns
from citric_rs.text.detokenizer import Detokenizer


class Choice:
    """Give each chunk in turn to `piece`, for a stream, or to `keep` and then call `whole`."""

    def __init__(self, llm: LLM, echo: Echo | None = None) -> None:
        self.echo, self._llm = echo, llm
        self._texts: list[str] = []
        self._columns: Columns = {}
        self._finish_reason: str | None = None

    def opening(self) -> Json | None:
        """The piece of a stream that comes before any chunk, if there is one."""
        return None

    def piece(self, chunk: Chunk) -> Json | None:
        """None if the chunk says nothing."""
        raise NotImplementedError

    def keep(self, chunk: Chunk) -> None:
        self._texts.append(chunk.text)
        self._finish_reason = chunk.finish_reason
        for name, items in (self._columns_of(chunk) or {}).items():
            self._columns.setdefault(name, EncodedList()).runs += items.runs

    def whole(self) -> Json:
        raise NotImplementedError

    def _columns_of(self, chunk: Chunk) -> Columns | None:
        raise NotImplementedError


class ChatChoice(Choice):
    def __init__(self, llm: LLM, *, uses_functions: bool) -> None:
        """A request that `uses_functions` gets its call in OpenAI's older shape."""
        super().__init__(llm)
        self._uses_functions = uses_functions
        self._reasoning: list[str] = []
        self._calls: list[ToolCall] = []
        self._has_begun = False

    def piece(self, chunk: Chunk) -> Json | None:
        delta: Json = {} if self._has_begun else {"role": "assistant", "content": ""}
        self._has_begun = True
        said = {"content": chunk.text, "reasoning_content": chunk.reasoning}
        delta |= {key: value for key, value in said.items() if value}
        delta |= self._call_fields(chunk.tool_calls, first_index=len(self._calls))
        self._calls += chunk.tool_calls
        if not (delta or chunk.logprobs or chunk.finish_reason):
            return None
        return {"delta": delta} | self._ending(self._columns_of(chunk), chunk.finish_reason)

    def keep(self, chunk: Chunk) -> None:
        super().keep(chunk)
        self._reasoning.append(chunk.reasoning)
        self._calls += chunk.tool_calls

    def whole(self) -> Json:
        text = "".join(self._texts)
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if reasoning := "".join(self._reasoning):
            message["reasoning_content"] = reasoning
        if self._calls:
            message |= {"content": text or None} | self._call_fields(self._calls, first_index=None)
        return {"message": message} | self._ending(self._columns, self._finish_reason)

    def _columns_of(self, chunk: Chunk) -> Columns | None:
        return None if chunk.logprobs is None else chat_columns(self._llm, chunk.logprobs)

    def _call_fields(self, calls: list[ToolCall], *, first_index: int | None) -> Json:
        """Only the calls of a stream have indices."""
        if not calls:
            return {}
        if self._uses_functions:
            return {"function_call": _function(calls[0])}
        shaped: list[Json] = [
            {"id": it.id, "type": "function", "function": _function(it)} for it in calls
        ]
        if first_index is not None:
            shaped = [{"index": index, **it} for index, it in enumerate(shaped, first_index)]
        return {"tool_calls": shaped}

    def _ending(self, columns: Columns | None, reason: str | None) -> Json:
        is_function_call = self._uses_functions and reason == "tool_calls"
        return {
            "logprobs": {**columns, "refusal": None} if columns else None,
            "finish_reason": "function_call" if is_function_call else reason,
        }


def _function(call: ToolCall) -> Json:
    return {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}


class TextChoice(Choice):
    def __init__(self, llm: LLM, reply: Reply, prompt: Any, echo: Echo | None) -> None:
        super().__init__(llm, echo)
        self._reply = reply
        self._speller = Detokenizer(llm.tokenizer, after=reply.prompt_ids)
        # Offsets count from the start of the prompt's text, echoed or not.
        self._offset = len(echo.text if echo else prompt if isinstance(prompt, str) else "")

    def opening(self) -> Json | None:
        if self.echo is None or not (self.echo.text or self.echo.columns):
            return None
        return {"text": self.echo.text, "logprobs": self.echo.columns, "finish_reason": None}

    def piece(self, chunk: Chunk) -> Json | None:
        if not (chunk.text or chunk.logprobs is not None or chunk.finish_reason):
            return None
        return {
            "text": chunk.text,
            "logprobs": self._columns_of(chunk),
            "finish_reason": chunk.finish_reason,
        }

    def whole(self) -> Json:
        text, columns = "".join(self._texts), self._columns
        if self.echo is not None:
            text = self.echo.text + text
            echoed = (self.echo.columns or {}).items()
            columns = {name: EncodedList(it.runs + columns[name].runs) for name, it in echoed}
        return {"text": text, "logprobs": columns or None, "finish_reason": self._finish_reason}

    def _columns_of(self, chunk: Chunk) -> Columns | None:
        if chunk.logprobs is None:
            return None
        texts, offset = list(map(self._speller.push, chunk.token_ids)), self._offset
        self._offset += sum(map(len, texts))
        logprobs = chunk.logprobs
        # Clients that score an echo drop its last entry, as that of the one token they asked for.
        if self.echo is not None and chunk.finish_reason and (stop := self._reply.stop_logprob):
            texts, logprobs = [*texts, ""], [*logprobs, stop]
        return text_columns(self._llm, texts, logprobs, offset)
