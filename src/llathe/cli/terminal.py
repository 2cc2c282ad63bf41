"""The terminal side of `llathe run`: it streams answers, and reads messages in a loop."""

import os
import sys
from collections.abc import Generator, Mapping
from contextlib import closing, suppress
from typing import Any, TextIO

from llathe.api import Completion, Model
from llathe.chat import Content, Part, Reasoning
from llathe.errors import ContextError, LlatheError, RequestError

HELP = """\
Ctrl-C stops an answer, and Ctrl-D leaves. End a line with \\ to go on in the next.
/undo forgets the last exchange, /clear all of them, and /exit leaves."""

# A model's words must not be able to command the terminal.
_UNPRINTABLE = dict.fromkeys({*range(0x20), *range(0x7F, 0xA0)} - {ord("\t"), ord("\n")})


class TerminalChat:
    """A conversation in the terminal, with its history.

    With `raw` there is no chat template and no history: each prompt is continued on its own.
    """

    def __init__(
        self, model: Model, system: str | None, raw: bool, sampling: Mapping[str, Any]
    ) -> None:
        self._model, self._raw, self._sampling = model, raw, sampling
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._history: list[dict[str, str]] = []

    def answer(self, prompt: str) -> Completion:
        """Print the answer as it streams. The history keeps as much of it as was printed."""
        if self._raw:
            return _show(self._model.stream(prompt, **self._sampling), [])
        if not prompt:
            raise RequestError("the prompt is empty")
        question = {"role": "user", "content": prompt}
        messages = [*self._system, *self._history, question]
        shown: list[str] = []
        try:
            return _show(self._model.stream_parts(messages, **self._sampling), shown)
        finally:
            if shown:
                self._history += [question, {"role": "assistant", "content": "".join(shown)}]

    def filled_context(self, completion: Completion) -> bool:
        """Whether the answer ended because the context was full."""
        length = completion.prompt_tokens + len(completion.tokens)
        return completion.finish_reason == "length" and length >= self._model.context

    def interact(self) -> None:
        """Read messages and commands, and answer them, until the user leaves."""
        with suppress(ImportError):  # Windows' console edits lines by itself.
            import readline

            # Without this, each line of a pasted text would be a message of its own.
            readline.parse_and_bind("set enable-bracketed-paste on")
        _note(HELP)
        while True:
            try:
                self._respond(_read_message())
            except KeyboardInterrupt:
                _note("")
            except EOFError:
                return
            except UnicodeDecodeError as error:
                _note(f"llathe: that is not valid {error.encoding}")
            except LlatheError as error:
                _note(f"llathe: {error}")
                if isinstance(error, ContextError):
                    self._explain_full_context()

    def _respond(self, message: str) -> None:
        match message.strip():
            case "":
                pass
            case "/exit" | "/quit":
                raise EOFError
            case "/help":
                _note(HELP)
            case "/undo" | "/clear" as command:
                self._history = self._history[:-2] if command == "/undo" else []
                _note(f"exchanges remembered: {len(self._history) // 2}")
            case _:
                completion = self.answer(message)
                used = min(completion.prompt_tokens + len(completion.tokens), self._model.context)
                _note(f"{timings(completion)} | context {used} of {self._model.context}")
                if self.filled_context(completion):
                    self._explain_full_context()

    def _explain_full_context(self) -> None:
        remedy = "/undo or /clear makes room" if self._history else "Send less"
        _note(f"The context of {self._model.context} tokens is full. {remedy}; -c sets its size.")


def timings(completion: Completion) -> str:
    """One line with a completion's token counts and speeds."""

    def speed(tokens: int, seconds: float) -> str:
        return f", {tokens / seconds:.1f} t/s" if tokens and seconds else ""

    cached, seconds = completion.cached_tokens, completion.timings
    prompt = f"prompt {completion.prompt_tokens} tokens" + (f" ({cached} cached)" if cached else "")
    prompt += speed(completion.prompt_tokens - cached, seconds.prompt_seconds)
    # The first token comes from the prompt's last step.
    decoded = max(0, len(completion.tokens) - 1)
    return f"{prompt} | decode {decoded} tokens{speed(decoded, seconds.decode_seconds)}"


def _show(parts: Generator[Part | str, None, Completion], shown: list[str]) -> Completion:
    """The answer goes to standard output and into `shown`, and reasoning to standard error."""
    reasoning = False
    with closing(parts):
        try:
            while True:
                match next(parts):
                    case Reasoning(text):
                        reasoning = True
                        _write(text, sys.stderr, dim=True)
                    case Content(text) | str(text):
                        if reasoning and not shown:
                            _note("\n")
                        shown.append(text)
                        _write(text, sys.stdout)
        except StopIteration as end:
            print(flush=True)
            completion: Completion = end.value
    return completion


def _write(text: str, file: TextIO, dim: bool = False) -> None:
    if file.isatty():
        text = text.translate(_UNPRINTABLE)
        text = f"\x1b[2m{text}\x1b[22m" if dim and not os.environ.get("NO_COLOR") else text
    print(text, end="", file=file, flush=True)


def _read_message() -> str:
    lines = [_read_line("> ")]
    while lines[-1].endswith("\\"):
        lines[-1:] = lines[-1][:-1], _read_line(". ")
    return "\n".join(lines)


def _read_line(prompt: str) -> str:
    if not sys.stdout.isatty():  # `input` would write the prompt among the answers.
        print(prompt, end="", file=sys.stderr, flush=True)
        prompt = ""
    try:
        return input(prompt)
    except EOFError:
        _note("")
        raise


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
