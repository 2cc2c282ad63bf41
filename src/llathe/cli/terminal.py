"""Shows a model's answer as it streams, and how fast it came."""

import os
import sys
from collections.abc import Generator
from contextlib import closing
from typing import TextIO

from llathe.api import Completion
from llathe.chat import Content, Part, Reasoning
from llathe.frozen import Frozen

# A model's words must not be able to command the terminal.
_UNPRINTABLE = dict.fromkeys({*range(0x20), *range(0x7F, 0xA0)} - {ord("\t"), ord("\n")})


class Display(Frozen):
    """`color` is on, off or auto, which heeds NO_COLOR. Only a terminal is ever given styles."""

    color: str = "auto"
    markdown: bool = False

    def show(self, parts: Generator[Part | str, None, Completion], shown: list[str]) -> Completion:
        """The answer goes to standard output and into `shown`, and reasoning to standard error."""
        renderer = None
        if self.markdown and self._styles(sys.stdout):
            from llathe.cli.markdown import MarkdownWriter

            renderer = MarkdownWriter(sys.stdout)
        reasoning = False
        with closing(parts):
            try:
                while True:
                    match next(parts):
                        case Reasoning(text):
                            reasoning = True
                            self.write(text, sys.stderr, dim=True)
                        case Content(text) | str(text):
                            if reasoning and not shown:
                                self.note("\n")
                            shown.append(text)
                            if renderer:
                                renderer.write(text.translate(_UNPRINTABLE))
                            else:
                                self.write(text, sys.stdout)
            except StopIteration as end:
                completion: Completion = end.value
        if renderer:
            renderer.end_line()
            renderer.end_table()
        else:
            print(flush=True)
        return completion

    def note(self, text: str, dim: bool = False) -> None:
        """A line on standard error."""
        self.write(text, sys.stderr, dim)
        print(file=sys.stderr, flush=True)

    def write(self, text: str, file: TextIO, dim: bool = False) -> None:
        text = text.translate(_UNPRINTABLE) if file.isatty() else text
        text = f"\x1b[2m{text}\x1b[22m" if dim and self._styles(file) else text
        print(text, end="", file=file, flush=True)

    def _styles(self, file: TextIO) -> bool:
        unwanted = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
        return file.isatty() and (self.color == "on" or (self.color == "auto" and not unwanted))


def timings(completion: Completion) -> str:
    """One line with a completion's token counts and speeds, and any time spent compiling."""

    def speed(tokens: int, seconds: float) -> str:
        return f", {tokens / seconds:.1f} t/s" if tokens and seconds else ""

    cached, seconds = completion.cached_tokens, completion.timings
    prompt = f"prompt {completion.prompt_tokens} tokens" + (f" ({cached} cached)" if cached else "")
    prompt += speed(completion.prompt_tokens - cached, seconds.prompt_seconds)
    # The first token comes from the prompt's last step.
    decoded = max(0, len(completion.tokens) - 1)
    line = f"{prompt} | decode {decoded} tokens{speed(decoded, seconds.decode_seconds)}"
    compiling = seconds.compile_seconds
    return f"compile {compiling:.2f} s | {line}" if compiling >= 0.005 else line
