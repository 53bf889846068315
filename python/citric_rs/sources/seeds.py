"""Openings of the text that a model samples to calibrate itself."""

from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING

from citric_rs.chat.format import ChatFormat
from citric_rs.errors import CitricError

if TYPE_CHECKING:
    from citric_rs.text.tokenizer import Tokenizer

# Some templates print the date, which must not change what a model is packed to.
_FIXED_DAY = datetime(2025, 1, 1)

# Alternately a request for the chat template and a text to continue, so that any
# leading few are already a mixture.
_PAIRS = (
    ("Why does bread rise?", "def merge_intervals(intervals):\n    "),
    ("Write a SQL query that finds late orders.", "Le marché ouvre à sept heures, et"),
    ("¿Cómo se prepara una tortilla de patatas?", "The ferry had already left when"),
    ("What is 17% of 240? Show the steps.", "这座城市的历史可以追溯到"),
    ("Erkläre kurz, wie ein Kühlschrank arbeitet.", "#include <stdio.h>\n\nint main("),
    ("Draft an email to move our meeting.", "Весной река выходит из берегов, и"),
    ("List five birds as a JSON array.", "Glaciers form where snow"),
    ("Tell me a story about a lighthouse.", "駅の近くに小さな本屋があり、"),
    ("Fix this: for i in range(3) print(i)", "Il treno per Napoli è partito con"),
    ("Quels sont les effets du café ?", "export async function fetchUser(id: string) {\n"),
    ("请解释一下为什么会下雨。", "The committee voted on Tuesday to"),
    ("I feel nervous about my interview.", "Lemma 2. Let $f$ be continuous on $[0, 1]$. Then"),
    ("Write a Rust function to reverse words.", "A receita leva três ovos e"),
    ("Translate into German: The door is open.", '<div class="card">\n  <h2>'),
    ("Compare tea and coffee in a table.", "오늘 아침에는 비가 와서"),
    ("Как выучить новый язык?", "تقع المدينة على ضفاف النهر، و"),
)


def usable_prompts(
    tokenizer: "Tokenizer | None", template: str | None, vocab_size: int
) -> list[list[int]]:
    """The prompts that the model has every token of. A model without a tokenizer gets none."""
    spelled = [] if tokenizer is None else prompts(tokenizer, template)
    return [ids for ids in spelled if max(ids) < vocab_size]


def prompts(tokenizer: "Tokenizer", template: str | None) -> list[list[int]]:
    chat_format = ChatFormat.of(template, tokenizer)

    def request(text: str) -> list[int]:
        if template is not None:
            from citric_rs.chat.prompt import encode_chat

            # A template that cannot be run fails chat alone, not the load.
            with suppress(CitricError):
                messages = [{"role": "user", "content": text}]
                return encode_chat(chat_format, tokenizer, messages, now=_FIXED_DAY)
        return tokenizer.encode_prompt(text + "\n")

    pairs = ((request(asked), tokenizer.encode_prompt(opening)) for asked, opening in _PAIRS)
    return [prompt for pair in pairs for prompt in pair if prompt]
