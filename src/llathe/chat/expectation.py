"""What a reply may consist of. The parser and the grammar both follow from it."""

from collections.abc import Mapping
from dataclasses import field
from typing import Literal

from llathe.chat.formats.families import COMMON_VARIANTS, HERMES
from llathe.chat.formats.parameters import Tool
from llathe.chat.formats.records import Calls, Format, tags
from llathe.frozen import Frozen

Start = Literal["reasoning", "answer", "either"]


class Expectation(Frozen):
    """A reply in `format` that may call `tools`."""

    format: Format = HERMES
    tools: Mapping[str, Tool] = field(default_factory=dict)
    start: Start = "either"
    """Where the prompt leaves the model: in open reasoning, past any, or free to open it."""
    continues: bool = False
    """Whether the reply goes on from text that the request gave."""
    parallel: bool = True
    constrained: bool = False
    """Whether a grammar holds the calls to the format and to their schemas."""
    inline_reasoning: bool = False
    """Whether reasoning stays in the content, with its tags."""
    taken_ids: frozenset[str] = frozenset()
    """The ids of the conversation's earlier calls."""

    @property
    def spellings(self) -> tuple[Calls, ...]:
        """The ways to write a call that count. Under a grammar, no other way has been checked."""
        format = self.format
        if not self.tools:
            return ()
        if self.constrained:
            return (format.calls,)
        return tuple(dict.fromkeys((format.calls, *format.variants, *COMMON_VARIANTS)))

    @property
    def tags(self) -> frozenset[str]:
        """The tags that the parser must see, even where they are control tokens."""
        return tags(self.spellings, self.format.reasoning, self.format.answer, self.format.ignored)
