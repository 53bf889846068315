"""Openings of the text that a model samples to calibrate its sketch head."""

from contextlib import suppress
from typing import TYPE_CHECKING

from citric_rs.errors import CitricError

if TYPE_CHECKING:
    from citric_rs.tokenizer import Tokenizer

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
)


def prompts(tokenizer: "Tokenizer", template: str | None) -> list[list[int]]:
    def request(text: str) -> list[int]:
        if template is not None:
            from citric_rs import chat

            # A template that cannot be run fails chat alone, not the load.
            with suppress(CitricError):
                return chat.encode(template, tokenizer, [{"role": "user", "content": text}])
        return tokenizer.encode_prompt(text + "\n")

    pairs = ((request(asked), tokenizer.encode_prompt(opening)) for asked, opening in _PAIRS)
    return [prompt for pair in pairs for prompt in pair if prompt]
