"""The flags of `run` that say what is asked, and whether a conversation follows."""

import re
from pathlib import Path
from typing import Annotated

from llathe.cli.flags import Option
from llathe.cli.text_file import (
    is_standard_input,
    is_terminal_input,
    read_piped_input,
    read_standard_input,
    strip_bom,
    text_or_file,
)
from llathe.errors import RequestError
from llathe.frozen import Frozen

ESCAPES = {b"n": b"\n", b"r": b"\r", b"t": b"\t", b"'": b"'", b'"': b'"', b"\\": b"\\"}


class Prompting(Frozen):
    prompt_option: Annotated[str | None, Option("-p", "--prompt", help="The prompt.")] = None
    file: Annotated[Path | None, Option("-f", "--file", help="A file with the prompt.")] = None
    system: Annotated[str | None, Option("-sys", "--system-prompt", help="Instructions.")] = None
    system_file: Annotated[
        Path | None, Option("-sysf", "--system-prompt-file", help="The same, from a file.")
    ] = None
    raw: Annotated[bool, Option("--raw", help="Continue the text; no chat template.")] = False
    no_conversation: Annotated[
        bool, Option("-no-cnv", "--no-conversation", help="--raw and -e, as in llama.cpp.")
    ] = False
    conversation: Annotated[
        bool,
        Option(
            *("-cnv", "--conversation", "-i", "--interactive"),
            help="Go on in a conversation after the prompt.",
        ),
    ] = False
    interactive_first: Annotated[
        bool, Option("-if", "--interactive-first", help="Take the prompt as the system prompt.")
    ] = False
    single_turn: Annotated[
        bool, Option("-st", "--single-turn", help="Leave after the first answer.")
    ] = False
    escape: Annotated[
        bool | None,
        Option("--escape/--no-escape", "-e", help="Read \\n and the like in the prompt."),
    ] = None
    stdin: Annotated[
        bool | None,
        Option("--stdin/--no-stdin", help="Wait for piped text however late it is, or take none."),
    ] = None

    @property
    def continues_text(self) -> bool:
        return self.raw or self.no_conversation

    def converses(self, prompt: str | None) -> bool:
        """Whether messages are read from the terminal, after `prompt` if there is one."""
        asked = self.conversation and not self.single_turn
        return prompt is None or (asked and is_terminal_input())

    def read(self, argument: str | None) -> tuple[str | None, str | None]:
        """The system prompt, and the prompt. Piped text comes first, and then what is asked."""
        if sum(given is not None for given in (argument, self.prompt_option, self.file)) > 1:
            raise RequestError("give one prompt: an argument, -p or -f")
        system = text_or_file("--system-prompt", self.system, self.system_file)
        if self.continues_text and system is not None:
            raise RequestError("a system prompt needs the chat template, which --raw leaves out")
        prompt = self.prompt_option if argument is None else argument
        prompt = text_or_file("--prompt", prompt, self.file)
        if self.no_conversation if self.escape is None else self.escape:
            system, prompt = system and _unescape(system), prompt and _unescape(prompt)
        if self.interactive_first and not self.continues_text:
            system, prompt = "\n\n".join(filter(None, (system, prompt))) or None, None
        if is_terminal_input():
            return system, prompt
        if prompt is None:
            if self.stdin is False:
                raise RequestError("--no-stdin needs a prompt: an argument, -p or -f")
            return system, strip_bom(read_standard_input())
        if self.stdin is False or (self.file and is_standard_input(self.file)):
            return system, prompt
        piped = read_standard_input() if self.stdin else read_piped_input()
        piped = strip_bom(piped).rstrip("\r\n")
        return system, "\n\n".join(filter(None, (piped if piped.strip() else "", prompt)))


def _unescape(text: str) -> str:
    """llama.cpp's escapes. \\xHH is a byte, so several may make up a character."""

    def replace(match: re.Match[bytes]) -> bytes:
        return bytes.fromhex(match[1].decode()) if match[1] else ESCAPES.get(match[2], match[0])

    data = re.sub(rb"\\(?:x([0-9a-fA-F]{2})|(.))", replace, text.encode(errors="surrogateescape"))
    return data.decode(errors="surrogateescape")
