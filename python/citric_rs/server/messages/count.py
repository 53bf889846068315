"""How many tokens a request to the Messages API would give the model."""

import asyncio

from starlette.types import Send

from citric_rs.server.answer import Answer, send_json
from citric_rs.server.messages.body import MessagesBody


class TokenCount(Answer):
    async def submit(self, raw_body: bytearray) -> None:
        self._reserved = self._service.reserve(1)
        self.prompt_tokens = await asyncio.to_thread(self._count, raw_body)

    async def respond(self, send: Send) -> None:
        await send_json(send, lambda: {"input_tokens": self.prompt_tokens})

    def _count(self, raw_body: bytearray) -> int:
        body = MessagesBody.parse(raw_body).as_chat()
        (chat,) = body.prompts()
        return len(self._service.llm.request_ids(chat, body.params({})))
