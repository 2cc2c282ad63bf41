"""One call while it is being read."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from llathe.chat.formats.parameters import Tool
from llathe.chat.formats.reader import MismatchError, Reader, Reading
from llathe.chat.parts import CallArguments, CallStart, Part
from llathe.chat.tool_choice import new_call_id
from llathe.text.tools import ToolCall

_NAME = re.compile(r"[\w.-]*")


@dataclass
class Call:
    """Sends the parts of call number `index`. It starts with the first piece of its arguments.

    With `constrained`, the text follows the format's grammar.
    """

    index: int
    tools: Mapping[str, Tool]
    constrained: bool
    send: Callable[[Part], object]
    name: str = ""
    id: str = field(default_factory=new_call_id)
    pieces: list[str] = field(default_factory=list)

    @property
    def tool(self) -> Tool:
        return self.tools[self.name]

    def choose(self, name: object) -> None:
        if not isinstance(name, str) or name not in self.tools:
            raise MismatchError
        self.name = name

    def read_name(self, reader: Reader) -> Reading[None]:
        """Read the name of one of the tools, with no quotes around it."""
        yield from reader.spaces()
        for name in sorted(self.tools, key=len, reverse=True):
            if (yield from reader.take(name)):
                self.choose(name + (yield from reader.run(_NAME)))
                return
        raise MismatchError

    def emit(self, text: str) -> None:
        """Add a piece of the arguments' JSON."""
        if not self.pieces:
            self.send(CallStart(self.index, self.id, self.name))
        self.pieces.append(text)
        self.send(CallArguments(self.index, text))

    def finish(self) -> None:
        self.send(ToolCall(self.name, "".join(self.pieces), self.id))
