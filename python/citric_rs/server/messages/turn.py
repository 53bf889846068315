"""A reply as Anthropic's Messages API gives it: a content block for each part."""

import asyncio
import uuid
from collections.abc import Iterator

from citric_rs.server.encoding import Json, named_event
from citric_rs.server.errors import Refusal
from citric_rs.server.messages.body import MessagesBody
from citric_rs.server.turn import Part, Turn

# Some clients send thinking back only if it has a signature. This server checks none.
_SIGNATURE = "unsigned"
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesTurn(Turn):
    async def submit(self, raw_body: bytearray) -> None:
        body = await asyncio.to_thread(MessagesBody.parse, raw_body)
        self._stream, self._shows_reasoning = body.stream, body.thinking.display != "omitted"
        await self._queue(await asyncio.to_thread(body.as_chat))

    def failure(self, refusal: Refusal) -> list[bytes]:
        return named_event(refusal.for_anthropic())

    def _opening(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._whole()}

    def _part_start(self, part: Part) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": part.index, "content_block": _block(part)}

    def _delta(self, part: Part, piece: str) -> Json:
        kind, key = _DELTAS[part.kind]
        return _delta_event(part, {"type": kind, key: piece})

    def _part_end(self, part: Part) -> Iterator[Json]:
        if part.kind == "reasoning":
            yield _delta_event(part, {"type": "signature_delta", "signature": _SIGNATURE})
        yield {"type": "content_block_stop", "index": part.index}

    def _closing(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _whole(self) -> Json:
        return {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": self._service.settings.model_name,
            "content": [_block(part) for part in self._parts],
            **self._ending(),
            "usage": self._usage(),
        }

    def _ending(self) -> Json:
        reason, stop = None, None
        match self._finish_reason:
            case "tool_calls":
                reason = "tool_use"
            case "length":
                is_at_limit = self.generated_tokens == self._params.max_tokens
                reason = "max_tokens" if is_at_limit else "model_context_window_exceeded"
            case "stop":
                stop = self._replies[0].stop_string
                reason = "stop_sequence" if stop else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        """Unlike OpenAI's, the count of input leaves out what was cached."""
        return {
            "input_tokens": self.prompt_tokens - self._cached_tokens,
            "cache_read_input_tokens": self._cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.generated_tokens,
        }


def _block(part: Part) -> Json:
    """A stream starts each block empty, before the part has any pieces."""
    if call := part.call:
        arguments = call.arguments if part.pieces else {}
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
    if part.kind == "reasoning":
        signature = _SIGNATURE if part.pieces else ""
        return {"type": "thinking", "thinking": part.text, "signature": signature}
    return {"type": "text", "text": part.text}


def _delta_event(part: Part, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": part.index, "delta": delta}
