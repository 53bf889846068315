"""The turns of a chat, kept within the model's context."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from citric_rs import LLM, ContextOverflowError
from citric_rs.cli import report
from citric_rs.cli.answer import print_answer
from citric_rs.params import Params


class Turn(NamedTuple):
    question: str
    reply: str


@dataclass
class Conversation:
    llm: LLM
    params: dict[str, Any]
    system: str | None
    raw: bool
    """Raw text has no turns: each prompt stands alone."""
    quiet: bool
    turns: list[Turn] = field(default_factory=list)

    def answer_alone(self, question: str, *, brief: bool = False) -> None:
        """Prints the reply to a question that is no part of a chat."""
        prompt = question if self.raw else self._messages([], question)
        print_answer(self.llm, prompt, self.params, quiet=self.quiet, brief=brief)

    def answer(self, question: str, *, brief: bool = False) -> None:
        """Prints the reply. A turn that fails or is interrupted is not remembered."""
        if self.raw:
            return self.answer_alone(question, brief=brief)
        turns, params = self._fit(question)
        if dropped := len(self.turns) - len(turns):
            oldest = "the oldest turn was" if dropped == 1 else f"the {dropped} oldest turns were"
            report.note(f"[citric] the context is filling up, so {oldest} dropped")
        self.turns = turns
        messages = self._messages(turns, question)
        reply = print_answer(self.llm, messages, params, quiet=self.quiet, brief=brief)
        self.turns.append(Turn(question, reply))

    def _fit(self, question: str) -> tuple[list[Turn], dict[str, Any]]:
        """The latest turns that leave room for a reply, and the parameters of that reply.

        Half of the turns go at once, since any drop means that the rest must be prefilled again.
        """
        capacity, limit = self.llm.engine.capacity(), self.params.get("max_tokens")
        room = min(capacity // 4, limit or capacity)
        turns = self.turns
        while (free := capacity - self._count_tokens(turns, question)) < room and turns:
            turns = turns[max(len(turns) // 2, 1) :]
        if free < 1:
            raise ContextOverflowError(
                f"the message is too long for the context of {capacity} tokens, even alone. "
                "Shorten it, or raise --context or --kv-budget"
            )
        # The engine refuses a limit that the KV cache could not hold.
        return turns, self.params | ({"max_tokens": None} if limit and limit > free else {})

    def _count_tokens(self, turns: list[Turn], question: str) -> int:
        messages, params = self._messages(turns, question), Params.parse(self.params)
        try:
            return len(self.llm.request_ids(messages, params))
        except ContextOverflowError:
            return self.llm.info.context

    def _messages(self, turns: list[Turn], question: str) -> list[dict[str, str]]:
        messages = [] if self.system is None else [{"role": "system", "content": self.system}]
        for turn in turns:
            messages.append({"role": "user", "content": turn.question})
            messages.append({"role": "assistant", "content": turn.reply})
        return [*messages, {"role": "user", "content": question}]
