"""How a model's chats are written. A family's habits are recognised here, once, at load."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from citric_rs.chat.calls.form import CallForm
from citric_rs.chat.calls.gemma4 import Gemma4
from citric_rs.chat.calls.llama3 import Llama3
from citric_rs.chat.calls.qwen import Qwen
from citric_rs.chat.calls.xml import Xml
from citric_rs.errors import RequestError

if TYPE_CHECKING:
    from citric_rs.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Thinking:
    """What a model writes around its reasoning."""

    opener: str
    closer: str

    @property
    def markers(self) -> tuple[str, str]:
        """The parts that may be control tokens. Plain text can follow one in the opener."""
        return self.opener.partition(">")[0] + ">", self.closer


# In both tables, the first that fits a model is taken.
THINKING = (
    Thinking("<think>", "</think>"),  # Qwen
    Thinking("<|channel>thought", "<channel|>"),  # Gemma 4
)
CALL_FORMS = (Gemma4(), Qwen(), Xml(), Llama3())

REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
"""Where a message may hold its reasoning. `Completion` uses the first and the server the second."""

# Mistral's templates refuse a call whose id has any other length.
_CALL_ID_LENGTH = re.compile(r"id\s*\|\s*length\s*!=\s*(9)")


@dataclass(frozen=True)
class ChatFormat:
    template: str | None
    """Jinja source. None for a model that only continues text."""
    thinking: Thinking | None
    call_form: CallForm | None
    reasoning_keys: tuple[str, ...]
    """The keys under which the template looks for an earlier message's reasoning."""
    call_id_length: int | None
    """The one length that the template allows for the id of a call, if it insists on one."""
    tool_format: ChatFormat | None
    """Takes this one's place in chats with tools, if the model has a template for those."""

    @classmethod
    def of(
        cls, template: str | None, tokenizer: Tokenizer | None, tool_template: str | None = None
    ) -> ChatFormat:
        """Recognises the format by what the template and the vocabulary hold."""
        source, vocabulary = template or "", tokenizer or ()
        known = (it for it in THINKING if it.closer in source or it.closer in vocabulary)
        thinking = next(known, None)
        id_length = _CALL_ID_LENGTH.search(source)
        return cls(
            template=template,
            thinking=thinking,
            call_form=next((it for it in CALL_FORMS if it.is_taught_by(source)), None),
            reasoning_keys=tuple(key for key in REASONING_KEYS if key in source),
            call_id_length=int(id_length[1]) if id_length else None,
            tool_format=(
                replace(cls.of(tool_template, tokenizer), thinking=thinking)
                if tool_template
                else None
            ),
        )

    def with_tools(self) -> ChatFormat:
        return self.tool_format or self

    @property
    def has_one_call_a_turn(self) -> bool:
        """Whether a turn with a call can hold nothing else: no text, and no second call."""
        return self.call_form is not None and self.call_form.separator is None

    def need_call_form(self) -> CallForm:
        if self.call_form is None:
            *others, last = (form.family for form in CALL_FORMS)
            raise RequestError(
                f"tools need a chat template that writes calls as {', '.join(others)} or {last} "
                "does, and this model's does not; choose such a model, or use json_schema"
            )
        return self.call_form
