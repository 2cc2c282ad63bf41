"""The reasoning budget: after so many tokens of reasoning, the tokens that close it are forced."""

import codecs
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from llathe.frozen import Frozen
from llathe.text import Tokenizer

# A character has at most this many bytes after its first.
_CONTINUATION_BYTES = 3
# More than any mark has.
_RECENT_BYTES = 256


class ReasoningMarks(Frozen):
    """The token sequences around a model's reasoning, and whether the prompt has `opened` it.

    Reasoning is the start of a reply. If it is `interleaved`, it may also come later, with a new
    budget each time. `exits` end it as `closing` does, such as the start of a tool call.
    """

    opening: Sequence[int]
    closing: Sequence[int]
    opened: bool
    interleaved: bool = False
    exits: Sequence[Sequence[int]] = ()


class ReasoningBudget(Frozen):
    """How far one answer has got. Marks are found by their text, however tokens divide it."""

    marks: ReasoningMarks
    tokenizer: Tokenizer
    budget: int
    state: Literal["before", "reasoning", "over"]
    used: int = 0
    recent: bytes = b""
    """The end of the text since the last mark."""

    @classmethod
    def start(cls, marks: ReasoningMarks, tokenizer: Tokenizer, budget: int) -> "ReasoningBudget":
        return cls(marks, tokenizer, budget, "reasoning" if marks.opened else "before")

    @property
    def forced(self) -> int | None:
        """The token that must come next, if any. A character that has begun is finished first."""
        if self.state != "reasoning" or self.used < self.budget:
            return None
        _, whole = codecs.utf_8_decode(self.recent, "replace", False)
        if whole < len(self.recent) and self.used < self.budget + _CONTINUATION_BYTES:
            return None
        closing = self.marks.closing
        begun = (n for n in range(len(closing)) if self.recent.endswith(self._text(closing[:n])))
        return closing[max(begun)]

    def after(self, token: int) -> "ReasoningBudget":
        if self.state == "over":
            return self
        marks, text = self.marks, self.recent + self.tokenizer.piece(token)
        if self.state == "reasoning":
            ends = (self._text(end).strip() for end in (marks.closing, *marks.exits))
            if any(end and end in text for end in ends):
                return replace(self, state="before" if marks.interleaved else "over", recent=b"")
        elif (opening := self._text(marks.opening).strip()) in text:
            return replace(self, state="reasoning", used=0, recent=b"")
        elif not marks.interleaved and not opening.startswith(text.lstrip()):
            return replace(self, state="over")
        return replace(self, used=self.used + 1, recent=text[-_RECENT_BYTES:])

    def _text(self, tokens: Sequence[int]) -> bytes:
        return b"".join(map(self.tokenizer.piece, tokens))
