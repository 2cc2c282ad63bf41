"""Stop conditions for code completion: llama.cpp's `n_indent` and `t_max_predict_ms`."""

import re

from llathe.frozen import Frozen

_LINE_START = re.compile(r"\n([ \t]*)(?=[^ \t\r\n])")
_OPEN_LINE = re.compile(r"\n[ \t]*\Z")


class LineLimits(Frozen):
    """When an answer ends at a line break. Zero is no limit.

    It ends at a line, other than the first or a blank one, that has fewer than `indent` spaces or
    tabs. It also ends at the first line break more than `seconds` after its first token.
    """

    indent: int = 0
    seconds: float = 0


class LineCutter:
    """Applies LineLimits to one answer as its text arrives."""

    def __init__(self, limits: LineLimits) -> None:
        self._limits = limits
        self._open = ""
        """The last line break and what follows it, as long as that is blank."""

    def cut(self, text: str, seconds: float) -> str | None:
        """If the answer ends in this piece of `text`, the part of it to keep. Otherwise None."""
        joined = self._open + text
        for start in _LINE_START.finditer(joined):
            if len(start[1]) < self._limits.indent:
                return joined[len(self._open) : start.end()]
        self._open = found[0] if (found := _OPEN_LINE.search(joined)) else ""
        return text if "\n" in text and 0 < self._limits.seconds < seconds else None
