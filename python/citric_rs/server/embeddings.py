"""OpenAI's embeddings."""

import asyncio
import base64
from collections.abc import Iterator, Sequence
from typing import Literal

from pydantic import Field
from starlette.types import Send

from citric_rs import ContextOverflowError
from citric_rs.server.answer import Answer, send_json
from citric_rs.server.bodies import Texts, each_text
from citric_rs.server.encoding import EncodedList, Json, encode
from citric_rs.server.errors import Refusal
from citric_rs.server.strict import Strict
from citric_rs.support import lists

MOST_TEXTS = 2048
MOST_TOKENS = 300_000
"""In all the texts of a request."""

# The texts go to the engine in batches of about this size. A client that leaves wastes only one.
_BATCH_TOKENS = 1024


class EmbeddingsBody(Strict):
    labels = ("user",)

    model: str = ""
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)


class Embeddings(Answer):
    async def submit(self, raw_body: bytearray) -> None:
        self._reserved = self._service.reserve(1)
        await asyncio.to_thread(self._prepare, raw_body)

    async def respond(self, send: Send) -> None:
        data = EncodedList()
        for batch in _batches(self._texts):
            async with self._service.embedding_threads:
                data.runs += await asyncio.to_thread(self._embed, batch, len(data.runs))
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), self.prompt_tokens)
        name = self._service.settings.model_name
        await send_json(
            send, lambda: {"object": "list", "model": name, "data": data, "usage": usage}
        )

    def _prepare(self, raw_body: bytearray) -> None:
        """Checks every text before any is embedded."""
        llm, body = self._service.llm, EmbeddingsBody.parse(raw_body)
        self._format, self._dimensions = body.encoding_format, body.dimensions
        if (body.dimensions or 0) > (size := llm.info.hidden_size):
            raise Refusal(400, f"dimensions must be at most the model's {size}", param="dimensions")
        if len(texts := each_text(body.input)) > MOST_TEXTS:
            raise Refusal(400, f"input has over {MOST_TEXTS} texts; split it", param="input")
        self._texts: list[list[int]] = []
        for index, text in enumerate(texts):
            with lists.at_index("text", index):
                ids = llm.embedding_ids(text)
                if len(ids) > llm.info.context:
                    raise ContextOverflowError(
                        f"the prompt is too long: it has {len(ids)} tokens, but the context holds "
                        f"{llm.info.context}; shorten it"
                    )
            self._texts.append(ids)
            self.prompt_tokens += len(ids)
            if self.prompt_tokens > MOST_TOKENS:
                raise Refusal(400, f"input has over {MOST_TOKENS} tokens; split it", param="input")

    def _embed(self, batch: list[list[int]], first_index: int) -> list[bytes]:
        """The encoded item for each text."""
        import numpy as np

        vectors = self._service.llm.embed(batch)
        if self._dimensions is not None:
            vectors = vectors[:, : self._dimensions]
            vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
        items = []
        for index, vector in enumerate(vectors, first_index):
            item: Json = {"object": "embedding", "index": index}
            if self._format == "base64":
                item["embedding"] = base64.b64encode(vector.astype("<f4").tobytes()).decode()
            else:
                item["embedding"] = vector.tolist()
            items.append(b"".join(encode(item)))
        return items


def _batches(texts: Sequence[list[int]]) -> Iterator[list[list[int]]]:
    batch, tokens = [], 0
    for ids in texts:
        batch.append(ids)
        tokens += len(ids)
        if tokens >= _BATCH_TOKENS:
            yield batch
            batch, tokens = [], 0
    if batch:
        yield batch
