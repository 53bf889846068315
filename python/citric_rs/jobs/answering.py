"""From rows to their records, through one engine."""

import asyncio
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from citric_rs import LLM, ModelError, RequestError
from citric_rs.jobs import row_params
from citric_rs.jobs.rows import Record, Row, is_null
from citric_rs.params import Params
from citric_rs.replies.reply import join

# Four times what the engine runs at once, so that one long reply does not starve it.
_ROWS_IN_FLIGHT = 256


@dataclass(frozen=True)
class Job:
    params: Mapping[str, Any]
    """For rows that do not set their own."""
    chat: bool = False
    """Whether a `prompt` is a user's message, rather than text to continue."""
    system: str | None = None

    def answer(self, llm: LLM, rows: Iterable[Row]) -> Iterator[Record]:
        """A record for each row, in order."""
        with asyncio.Runner() as runner:
            loop = runner.get_loop()
            tasks: deque[asyncio.Task[Record]] = deque()
            for row in rows:
                tasks.append(loop.create_task(self._record(llm, row)))
                if len(tasks) == _ROWS_IN_FLIGHT:
                    yield loop.run_until_complete(tasks.popleft())
            while tasks:
                yield loop.run_until_complete(tasks.popleft())

    def check(self, llm: LLM) -> None:
        """Raises if the parameters would fail every row."""
        params = Params.parse(self.params)
        is_chat = self.chat or self.system is not None or params.tools or params.template_args
        llm.submit([{"role": "user", "content": "?"}] if is_chat else [0], params).cancel()

    async def _record(self, llm: LLM, row: Row) -> Record:
        if row.problem is not None:
            return row.failure(row.problem)
        # A seed for every row makes a resumed job, or a shared one, repeat an unbroken run.
        params = {"seed": row.index, **self.params, **row_params.read(row.fields)}
        try:
            reply = join([chunk async for chunk in llm.astream(self._prompt(row), **params)])
        except (RequestError, ModelError, RecursionError) as error:
            return row.failure(str(error))
        extras = {
            "reasoning": reply.reasoning,
            "tool_calls": [dict(call) for call in reply.tool_calls],
            "token_logprobs": [asdict(entry) for entry in reply.logprobs or ()],
        }
        results = {"text": reply.text, "finish_reason": reply.finish_reason}
        return row.passed_through() | results | {key: it for key, it in extras.items() if it}

    def _prompt(self, row: Row) -> Any:
        messages = row.fields.get("messages")
        if is_null(messages):
            if not self.chat and self.system is None:
                return row.fields["prompt"]
            messages = [{"role": "user", "content": row.fields["prompt"]}]
        if not isinstance(messages, list) or not all(isinstance(it, dict) for it in messages):
            raise RequestError('"messages" must be a list of objects with a "role" and a "content"')
        if self.system is None or not messages or messages[0].get("role") == "system":
            return messages
        return [{"role": "system", "content": self.system}, *messages]
