"""The records that describe a format.

Their texts are what a template writes. White space in them is optional to the parser and the
grammar.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import astuple, is_dataclass

from llathe.chat.formats.arguments import JsonCall, Notation, Values
from llathe.chat.formats.reader import TAG
from llathe.frozen import Frozen
from llathe.text.tags import END_THINK, THINK

PLACEHOLDER = re.compile(r"(\{name\}|\{id\}|\{index\})")


class Calls(Frozen):
    """One way to write calls: `trigger`, `opening`, the calls, and `closing`.

    A call is its `head`, its `arguments` and its `tail`. The head may hold `{name}`, an `{id}` that
    the model makes up, and the call's `{index}`. `separator` parts calls. Without one, each call
    has a block of its own, and `gap` parts the blocks.

    Calls that are `leading` count only at the start of an answer. Those that are `tentative` could
    as well be an answer, and count only if the reply has nothing else.
    """

    trigger: str
    opening: str = ""
    head: str = ""
    arguments: Notation = JsonCall()
    tail: str = ""
    separator: str = ""
    closing: str = ""
    gap: str = ""
    leading: bool = False
    tentative: bool = False

    def write(self, calls: Sequence[tuple[str, str, Values]]) -> str:
        """The text of `calls`, each an id, a name and arguments."""
        texts = [
            self.head.format(name=name, id=id, index=index)
            + self.arguments.write(name, values)
            + self.tail
            for index, (id, name, values) in enumerate(calls)
        ]
        blocks = [self.separator.join(texts)] if self.separator else texts
        return self.gap.join(self.trigger + self.opening + x + self.closing for x in blocks)


class ReasoningTags(Frozen):
    """The texts that `open` and `close` reasoning. `resume` comes between it and what follows.

    If it is `interleaved`, a call may end it, and it may come after part of the answer.
    """

    open: str = THINK
    close: str = END_THINK
    resume: str = ""
    interleaved: bool = False


class Format(Frozen):
    """How a family writes a reply. `variants` are other ways in which its models write calls.

    `answer` opens the text for the user, and `ignored` is framing that may come anywhere in it.
    `clues` are texts that give the format away in a template that cannot write its calls.
    """

    name: str
    calls: Calls
    variants: tuple[Calls, ...] = ()
    reasoning: ReasoningTags = ReasoningTags()
    answer: str = ""
    ignored: tuple[str, ...] = ()
    clues: tuple[str, ...] = ()


def tags(*records: object) -> frozenset[str]:
    """The tags in the texts of `records`, any of which may be a special token."""

    def texts(value: object) -> Iterator[str]:
        if isinstance(value, str):
            yield value
        elif is_dataclass(value) and not isinstance(value, type):
            yield from texts(astuple(value))
        elif isinstance(value, tuple):
            for item in value:
                yield from texts(item)

    return frozenset(tag for text in texts(records) for tag in TAG.findall(text))
