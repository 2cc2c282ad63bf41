"""The streaming parser that splits an assistant's reply into reasoning, content and tool calls."""

import json
import re
from collections.abc import Callable, Iterator, Sequence

from llathe.chat.parts import CallArguments, CallStart, Content, Part, Reasoning
from llathe.chat.tool_choice import new_call_id
from llathe.text.tags import CALL, END_CALL, END_THINK, THINK
from llathe.text.tokenizer import Tokenizer
from llathe.text.tools import ToolCall, Tools, tool_names

# A closing tag inside one of the call's strings does not close it.
_CALL_BODY = re.compile(rf'((?:"(?:[^"\\]|\\.)*+"|(?!{END_CALL})[^"])*+){END_CALL}', re.DOTALL)
_CALL_KEYS = {"arguments", "parameters", "type", "id"}


def parser_for(
    tokenizer: Tokenizer, prompt_tokens: Sequence[int], tools: Tools, *, constrained: bool = False
) -> "ReplyParser":
    """A parser for the reply to `prompt_tokens`, whose template may have opened the reasoning
    already.

    A reply that is `constrained` by a schema or a grammar has no way to close it, and is all
    answer.
    """
    ending = b"".join(map(tokenizer.piece, prompt_tokens[-16:])).rstrip()
    return ReplyParser(tools, reasoning=ending.endswith(THINK.encode()) and not constrained)


class ReplyParser:
    """Parses one reply as its text arrives. The parts do not depend on how the text is divided.

    Reasoning counts only at the start of a reply, and a call only if it is well formed and names
    one of `tools`. Both take the white space around them. Everything else is content, unchanged.
    With `reasoning`, the reply starts inside `<think>`.
    """

    def __init__(self, tools: Tools = None, *, reasoning: bool = False) -> None:
        self._names = tool_names(tools)
        self._held = ""
        self._count = 0
        self._ended = False
        # Each state takes what it can from the held text, and may hand over to another.
        self._state: Callable[[], Iterator[Part]] = self._start
        self._strips = reasoning
        if reasoning:
            self._state = self._reasoning

    def push(self, text: str) -> list[Part]:
        """Add text, and return the parts that are now certain. A call comes whole."""
        self._held += text
        parts: list[Part] = []
        state = None
        while state != self._state:
            state = self._state
            if self._strips:
                self._held = self._held.lstrip()
                self._strips = not self._held
            for part in state():
                if isinstance(part, ToolCall):
                    start = CallStart(self._count, part.id, part.name)
                    parts += [start, CallArguments(self._count, part.arguments), part]
                    self._count += 1
                elif isinstance(part, CallStart) or part.text:
                    parts.append(part)
        return parts

    def flush(self) -> list[Part]:
        """End the reply, and return the parts that were still held back."""
        self._ended = True
        return self.push("")

    def _start(self) -> Iterator[Part]:
        text = self._held.lstrip()
        if text.startswith(THINK):
            self._skip(text.removeprefix(THINK), self._reasoning)
        elif not THINK.startswith(text) or self._ended:
            self._state = self._answer
        yield from ()

    def _reasoning(self) -> Iterator[Part]:
        text, found = self._take_until(END_THINK)
        yield Reasoning(text)
        if found or self._ended:
            self._skip(self._held.lstrip().removeprefix(END_THINK), self._answer)

    def _answer(self) -> Iterator[Part]:
        """The start of the answer, which for Llama 3 may be a bare JSON call with no tags."""
        if not self._names:
            yield Content(self._held)
            self._held = ""
        elif self._held.lstrip()[:1] not in ("", "{"):
            self._state = self._content
        elif self._ended:
            calls = self._calls(self._held)
            yield from calls
            self._held, self._state = "" if calls else self._held, self._content

    def _content(self) -> Iterator[Part]:
        text, found = self._take_until(CALL)
        yield Content(text)
        if found:
            self._state = self._tagged_call
        elif self._ended:
            yield Content(self._held)
            self._held = ""

    def _tagged_call(self) -> Iterator[Part]:
        start = self._held.index(CALL) + len(CALL)
        if END_CALL in self._held and (match := _CALL_BODY.match(self._held, start)):
            calls, end = self._calls(match[1]), match.end()
        elif self._ended:  # Models often leave the last closing tag out.
            calls, end = self._calls(self._held[start:]), len(self._held)
        else:
            return
        if calls:
            yield from calls
            self._skip(self._held[end:], self._content)
        else:
            yield Content(self._held[:start])
            self._held, self._state = self._held[start:], self._content

    def _skip(self, rest: str, state: Callable[[], Iterator[Part]]) -> None:
        """Go on from the first character of `rest` that is not white space."""
        self._held, self._state, self._strips = rest, state, True

    def _take_until(self, tag: str) -> tuple[str, bool]:
        """The text before `tag`, or before what may become it, and whether the tag is there.
        White space at the end of that text stays held.
        """
        held = self._held
        end = held.find(tag)
        found = end >= 0
        if not found:
            end = held.rfind(tag[0])
            end = end if end >= 0 and tag.startswith(held[end:]) and not self._ended else len(held)
        text = held[:end].rstrip()
        self._held = held[len(text) :]
        return text, found

    def _calls(self, text: str) -> list[ToolCall]:
        """The calls that `text` consists of, or none if it has anything else."""
        calls = []
        try:
            while text := text.lstrip("; \t\r\n"):
                value, end = json.JSONDecoder().raw_decode(text)
                calls.append(self._call(value))
                text = text[end:]
        except (ValueError, RecursionError):
            return []
        return calls

    def _call(self, value: object) -> ToolCall:
        match value:
            case {"name": str(name), **rest} if name in self._names:
                arguments = rest.get("arguments", rest.get("parameters", {}))
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
                if isinstance(arguments, dict) and rest.keys() <= _CALL_KEYS:
                    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
                    text.encode()  # An escape may have spelled half of a surrogate pair.
                    return ToolCall(name, text, new_call_id())
        raise ValueError("not a call")
