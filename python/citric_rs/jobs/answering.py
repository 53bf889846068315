"""From rows to their records, through one engine."""

import asyncio
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from citric_rs import LLM, ModelError, RequestError
from citric_rs.jobs import row_params
from citric_rs.jobs.rows import CHOICE_FIELDS, REPLY_FIELDS, Record, Row, is_null
from citric_rs.params import Params
from citric_rs.replies.reply import join

# Four times what the engine runs at once, so that one long reply does not starve it.
_ROWS_IN_FLIGHT = 256

CHOICE_PARAMS = ("template_args",)
"""Nothing is sampled to classify, so the other parameters have no meaning."""


@dataclass(frozen=True)
class Job:
    params: Mapping[str, Any]
    """For rows that do not set their own."""
    chat: bool = False
    """Whether a `prompt` is a user's message, rather than text to continue."""
    system: str | None = None
    choices: Sequence[str] = ()
    """With these, each row is classified and no reply is written."""

    @property
    def results(self) -> tuple[str, ...]:
        return CHOICE_FIELDS if self.choices else REPLY_FIELDS

    def result_columns(self, rows: Iterable[Row]) -> list[str]:
        """The results that a table needs a column for, besides each choice's probability."""
        asked = {*self.params, *(name for row in rows for name in self.param_fields(row))}
        needs = {"tool_calls": "tools", "token_logprobs": "logprobs"}
        unused = {"probabilities", *(it for it, name in needs.items() if name not in asked)}
        return [it for it in self.results if it not in unused]

    def param_fields(self, row: Row) -> list[str]:
        """The fields of `row` that set a parameter."""
        return [it for it in row_params.names(row) if not self.choices or it in CHOICE_PARAMS]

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
        prompt: Any = [{"role": "user", "content": "?"}] if is_chat else [0]
        if self.choices:
            llm.classify(prompt, self.choices, template_args=params.template_args)
        else:
            llm.submit(prompt, params).cancel()

    async def _record(self, llm: LLM, row: Row) -> Record:
        if row.problem is not None:
            return row.failure(row.problem)
        params = {**self.params, **row_params.read(row)}
        find_results = self._choice if self.choices else self._reply
        try:
            return row.passed_through() | await find_results(llm, row, params)
        except (RequestError, ModelError, RecursionError) as error:
            return row.failure(str(error))

    async def _choice(self, llm: LLM, row: Row, params: Mapping[str, Any]) -> Record:
        probabilities = await asyncio.to_thread(
            llm.classify, self._prompt(row), self.choices, template_args=params.get("template_args")
        )
        best = max(self.choices, key=probabilities.__getitem__)
        return {"choice": best, "probabilities": probabilities}

    async def _reply(self, llm: LLM, row: Row, params: Mapping[str, Any]) -> Record:
        # A seed for every row makes a resumed job, or a shared one, repeat an unbroken run.
        params = {"seed": row.index, **params}
        reply = join([chunk async for chunk in llm.astream(self._prompt(row), **params)])
        extras = {
            "reasoning": reply.reasoning,
            "tool_calls": [dict(call) for call in reply.tool_calls],
            "token_logprobs": [asdict(entry) for entry in reply.logprobs or ()],
        }
        results = {"text": reply.text, "finish_reason": reply.finish_reason}
        return results | {key: it for key, it in extras.items() if it}

    def _prompt(self, row: Row) -> Any:
        messages = row.fields.get("messages") if row.prompt is None else None
        if is_null(messages):
            prompt = row.fields["prompt"] if row.prompt is None else row.prompt
            if not self.chat and self.system is None:
                return prompt
            messages = [{"role": "user", "content": prompt}]
        if not isinstance(messages, list) or not all(isinstance(it, dict) for it in messages):
            raise RequestError('"messages" must be a list of objects with a "role" and a "content"')
        if self.system is None or not messages or messages[0].get("role") == "system":
            return messages
        return [{"role": "system", "content": self.system}, *messages]
