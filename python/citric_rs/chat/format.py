"""How a model's chats are written. A family's habits are recognised here, once, at load."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from citric_rs.chat import channels
from citric_rs.chat.calls.form import CallForm
from citric_rs.chat.calls.gemma4 import Gemma4
from citric_rs.chat.calls.gpt_oss import GptOss
from citric_rs.chat.calls.lfm2 import Lfm2
from citric_rs.chat.calls.llama3 import Llama3
from citric_rs.chat.calls.minicpm5 import MiniCpm5
from citric_rs.chat.calls.ministral3 import Ministral3
from citric_rs.chat.calls.plain import Plain
from citric_rs.chat.calls.qwen import Qwen
from citric_rs.chat.calls.xml import Lfm3, Xml

if TYPE_CHECKING:
    from citric_rs.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Thinking:
    """What a model writes around its reasoning."""

    opener: str
    closer: str
    label: str = ""
    """Plain text that follows the opener, and is no part of the reasoning."""
    ends_at_call: bool = False
    """Whether a call may follow without the closer."""

    @property
    def opening(self) -> str:
        return self.opener + self.label

    def is_open_after(self, text: str) -> bool:
        return text.rstrip().endswith(self.opening)


# In both tables, the first that fits a model is taken.
THINKING = (
    Thinking("<think>", "</think>"),  # Qwen, LFM, MiniCPM5
    Thinking("<|channel>", "<channel|>", label="thought"),  # Gemma 4
    Thinking("[THINK]", "[/THINK]", ends_at_call=True),  # Ministral 3
)
CALL_FORMS = (Gemma4(), Qwen(), Lfm3(), Xml(), Llama3(), Lfm2(), GptOss(), Ministral3(), MiniCpm5())

REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
"""Where a message may hold its reasoning. `Completion` uses the first and the server the second."""

# Mistral's templates refuse a call whose id has any other length.
_CALL_ID_LENGTH = re.compile(r"id\s*\|\s*length\s*!=\s*(9)")
_THINKING_PART = re.compile(r"""type['"]?\]?\s*==\s*['"]thinking['"]""")


@dataclass(frozen=True)
class ChatFormat:
    template: str | None
    """Jinja source. None for a model that only continues text."""
    thinking: Thinking | None
    has_channels: bool
    """Whether a reply is a run of messages, each in a channel. Then `thinking` does not apply."""
    call_form: CallForm | None
    """The one that the template teaches, if we know it."""
    reasoning_keys: tuple[str, ...]
    """The keys under which the template looks for an earlier message's reasoning."""
    has_thinking_parts: bool
    """Whether it looks for that among the parts of the message's content."""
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
        known = (it for place in (source, vocabulary) for it in THINKING if it.closer in place)
        thinking = next(known, None)
        id_length = _CALL_ID_LENGTH.search(source)
        return cls(
            template=template,
            thinking=thinking,
            has_channels=channels.CHANNEL in source and channels.MESSAGE in source,
            call_form=next((it for it in CALL_FORMS if it.is_taught_by(source)), None),
            reasoning_keys=tuple(key for key in REASONING_KEYS if re.search(rf"\b{key}\b", source)),
            has_thinking_parts=bool(_THINKING_PART.search(source)),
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

    @property
    def form_for_tools(self) -> CallForm:
        """The form in which the model is asked to call tools."""
        return self.with_tools().call_form or Plain()

    @property
    def shows_calls(self) -> bool:
        """Whether the template can write the earlier calls of a chat, in whatever form."""
        return self.call_form is not None or "tool_calls" in (self.template or "")
