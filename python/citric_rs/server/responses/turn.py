"""A reply as OpenAI's Responses API gives it: an output item for each part."""

import asyncio
import time
import uuid
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any, NamedTuple

from citric_rs.server.encoding import Json
from citric_rs.server.errors import Refusal
from citric_rs.server.responses.body import ResponsesBody
from citric_rs.server.service import Service
from citric_rs.server.turn import Part, Turn

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class _Place(NamedTuple):
    """Where an item holds its text, and what the events about it are called."""

    key: str
    type: str
    part_events: str
    text_events: str


_ANSWER = _Place("content", "output_text", "content_part", "output_text")
_THINKING = _Place("content", "reasoning_text", "content_part", "reasoning_text")
_SUMMARY = _Place("summary", "summary_text", "reasoning_summary_part", "reasoning_summary_text")


class ResponsesTurn(Turn):
    def __init__(self, service: Service) -> None:
        super().__init__(service)
        self._id, self._created = uuid.uuid4().hex, int(time.time())
        self._sequence_numbers = count()

    async def submit(self, raw_body: bytearray) -> None:
        body = await asyncio.to_thread(ResponsesBody.parse, raw_body)
        self._stream = body.stream
        # A client that asks for a summary shows nothing else of the thinking.
        self._thinking = _SUMMARY if body.reasoning.summary else _THINKING
        await self._queue(await asyncio.to_thread(body.as_chat))
        self._settings = await asyncio.to_thread(body.settings)

    def failure(self, refusal: Refusal) -> list[bytes]:
        """The key `error` is what makes OpenAI's client raise."""
        error = refusal.for_openai()
        failed = self._response("failed") | {
            "error": {"code": "server_error", "message": str(refusal)}
        }
        return self._encoded(
            [
                error["error"] | error | {"type": "error"},
                {"type": "response.failed", "response": failed},
            ]
        )

    def _encoded(self, events: Iterable[Json]) -> list[bytes]:
        numbered = (it | {"sequence_number": next(self._sequence_numbers)} for it in events)
        return super()._encoded(numbered)

    def _opening(self) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield {"type": f"response.{name}", "response": self._response("in_progress")}

    def _part_start(self, part: Part) -> Iterator[Json]:
        yield _item_event("added", part, self._item(part))
        if not part.call:
            name = self._place(part).part_events
            yield self._event(f"{name}.added", part, part=self._content(part))

    def _delta(self, part: Part, piece: str) -> Json:
        name = "function_call_arguments" if part.call else self._place(part).text_events
        return self._event(f"{name}.delta", part, delta=piece)

    def _part_end(self, part: Part) -> Iterator[Json]:
        if part.call:
            whole = {"name": part.call.name, "arguments": part.text}
            yield self._event("function_call_arguments.done", part, **whole)
        else:
            place = self._place(part)
            yield self._event(f"{place.text_events}.done", part, text=part.text)
            yield self._event(f"{place.part_events}.done", part, part=self._content(part))
        yield _item_event("done", part, self._item(part))

    def _closing(self) -> Iterator[Json]:
        response = self._whole()
        yield {"type": f"response.{response['status']}", "response": response}

    def _whole(self) -> Json:
        is_cut = self._finish_reason == "length"
        return self._response("incomplete" if is_cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": {
                "input_tokens": self.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": self._cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": self.generated_tokens,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
                "total_tokens": self.prompt_tokens + self.generated_tokens,
            },
        }

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self._service.settings.model_name,
            "status": status,
            "output": [self._item(part) for part in self._parts],
            **dict.fromkeys(("error", "incomplete_details", "usage", "previous_response_id")),
            "store": False,
            "temperature": self._params.temperature,
            "top_p": self._params.top_p,
            **self._settings,
        }

    def _item(self, part: Part) -> Json:
        status = "completed" if part.pieces else "in_progress"
        if self._finish_reason == "length" and part is self._parts[-1] and not part.call:
            status = "incomplete"
        item = {"id": self._id_of(part), "status": status}
        if part.call:
            call = {"call_id": part.call.id, "name": part.call.name, "arguments": part.text}
            return item | {"type": "function_call", **call}
        texts = {self._place(part).key: [self._content(part)] if part.pieces else []}
        if part.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], **texts}
        return {**item, "type": "message", "role": "assistant", **texts}

    def _content(self, part: Part) -> Json:
        content: Json = {"type": self._place(part).type, "text": part.text}
        return content | {"annotations": []} if part.kind == "text" else content

    def _event(self, event: str, about: Part, /, **fields: Any) -> Json:
        if not about.call:
            fields[f"{self._place(about).key}_index"] = 0
        if event.startswith(_ANSWER.text_events):
            fields["logprobs"] = []
        where = {"item_id": self._id_of(about), "output_index": about.index}
        return {"type": f"response.{event}", **where, **fields}

    def _place(self, part: Part) -> _Place:
        return self._thinking if part.kind == "reasoning" else _ANSWER

    def _id_of(self, part: Part) -> str:
        return f"{_ID_PREFIXES[part.kind]}_{self._id}{part.index}"


def _item_event(name: str, part: Part, item: Json) -> Json:
    return {"type": f"response.output_item.{name}", "output_index": part.index, "item": item}
