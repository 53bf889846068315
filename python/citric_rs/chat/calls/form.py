"""What a form of tool call must say: what marks a call, and how to enforce one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from citric_rs.chat.calls.lark import Lark, literal
from citric_rs.chat.calls.reader import Call, read_calls
from citric_rs.support.converters import Schema

if TYPE_CHECKING:
    from citric_rs.text.tokenizer import Tokenizer

# What models write before a call in JSON, in place of their opener.
_LEADS = ("", "[", "```", "```[", "```json", "```json[", "<tools>", "<function_call>")


class CallForm(ABC):
    """How one family of models writes a call to a tool."""

    family: str
    """Its name in messages to the user."""
    opener: str | None = None
    """Without one, calls take up a whole reply."""
    closer: str | None = None
    """Without one, a call ends where the next begins."""
    needs_closer = False
    """Whether a call that lacks its closer may have been cut short, however whole it looks."""
    inner_markers: tuple[str, ...] = ()
    """Further control tokens that belong to a call."""
    end_markers: tuple[str, ...] = ()
    """Control tokens with which the model hands over to the tool."""
    separator: str | None = None
    """What stands between two enforced calls, if the template can show more than one."""

    def shown(self, tool: Schema) -> Schema:
        """A tool as the template wants it."""
        return tool

    def variables(self, tools: Sequence[Schema]) -> dict[str, Any]:
        """What a chat's template is given, so that it shows these tools."""
        return {"tools": [self.shown(tool) for tool in tools]}

    def unmarked_starts(self, tools: Collection[str]) -> list[str]:
        """How a reply begins, white space aside, if it is all calls and has no opener."""
        objects = [f'{{"name":"{name}",' for name in tools] if self.opener else ["{"]
        named = [f"[{name}(" for name in tools]
        named += [f"call:{name}{{" for name in tools] + [f"<function={name}>" for name in tools]
        return [lead + start for lead in _LEADS for start in objects] + named

    def read(self, text: str, tools: Mapping[str, Schema]) -> list[Call]:
        """The calls that `text` consists of. `tools` has each tool's parameters, by its name."""
        return read_calls(text, tools)

    @abstractmethod
    def is_taught_by(self, template: str) -> bool:
        """Whether a chat template shows its model calls in this form."""

    @abstractmethod
    def rule(self, lark: Lark, name: str, parameters: Schema) -> str:
        """The grammar of one call to the tool `name`."""

    def around_calls(self, lark: Lark, calls: str) -> str:
        """The grammar of a reply, given that of all its calls."""
        return calls

    def around_answer(self, lark: Lark, answer: str) -> str:
        """The grammar of a reply, given that of its answer."""
        return answer

    def grammar(
        self,
        tokenizer: Tokenizer,
        tools: Sequence[Schema],
        *,
        several: bool,
        answer: Schema | None = None,
    ) -> str:
        """Calls of `tools`, or else an `answer` in JSON if there is one."""
        lark = Lark(tokenizer)
        empty = {"properties": {}, "additionalProperties": False}
        functions = (tool["function"] for tool in tools)
        calls = (
            self.rule(lark, it["name"], {"type": "object", **(it.get("parameters") or empty)})
            for it in functions
        )
        start = call = lark.rule(" | ".join(map(lark.rule, calls)))
        if several and self.separator is not None:
            start += f" ({literal(self.separator) if self.separator else ''} {call})*"
        start = self.around_calls(lark, start)
        if answer is not None:
            start += f" | {self.around_answer(lark, lark.json(answer))}"
        return lark.source(start)
