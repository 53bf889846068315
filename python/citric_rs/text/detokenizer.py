"""Token ids to text, a token at a time."""

import codecs
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from citric_rs.text.tokenizer import Tokenizer


class Detokenizer:
    """Gives out whole characters only. A character that is never finished becomes one U+FFFD."""

    def __init__(
        self,
        tokenizer: "Tokenizer",
        *,
        after: Iterable[int] = (),
        skip_control: bool = True,
        markers: Collection[int] = (),
        verbatim: bool = False,
    ) -> None:
        """`after` is the text that these tokens continue, so that the first keeps its space.

        With `verbatim` it does so in any case. `markers` are control tokens that are not skipped.
        """
        self.tokenizer = tokenizer
        self._skip_control = skip_control
        self._markers = markers
        self._at_start = not verbatim and all(map(tokenizer.is_control, after))
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token_id: int) -> str:
        if (
            self._skip_control
            and self.tokenizer.is_control(token_id)
            and token_id not in self._markers
        ):
            return ""
        if self._at_start:
            self._at_start = False
            return self._utf8.decode(self.tokenizer.first_piece(token_id))
        return self._utf8.decode(self.tokenizer.piece(token_id))

    def finish(self) -> str:
        return self._utf8.decode(b"", final=True)
