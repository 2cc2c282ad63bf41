"""The models that a server holds, and the work that a request makes of them."""

import time
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version

from llathe.api import Model
from llathe.chat import ChatRequest, PreparedChat
from llathe.engine.jobs import Job
from llathe.engine.options import Options
from llathe.engine.requests import Generate
from llathe.engine.status import Status
from llathe.server import limits
from llathe.server.bodies import Json, encode_prompt
from llathe.server.errors import ContextExceededError, HttpError, blame, invalid
from llathe.text import Tokenizer
from llathe.text.infill import supports_infill

VERSION = version("llathe")
_STRIDE, _CUT = 1 << 16, 128
"""Characters that are counted at a time, and more tokens than a cut between them adds."""


@dataclass(frozen=True)
class Served:
    """A model under its name. `defaults` are the options that the command line set."""

    name: str
    model: Model
    defaults: Json = field(default_factory=dict)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.model.engine.tokenizer

    @cached_property
    def fills_in(self) -> bool:
        return supports_infill(self.tokenizer)

    def options(self, given: Json) -> Options:
        return Options.parse(self.defaults | given)

    def check_length(self, source: str, text: str) -> None:
        """Refuse a long text as soon as its start fills the context: a MiB takes a second."""
        tokens = 0
        for end in range(_STRIDE, len(text), _STRIDE):
            tokens += len(self.tokenizer.encode(text[end - _STRIDE : end], special=True)) - _CUT
            if tokens > self.model.context:
                raise ContextExceededError(source, tokens, self.model.context, counted_all=False)

    def encode(self, source: str, prompt: object) -> list[int]:
        parts = prompt if isinstance(prompt, list) else [prompt]
        self.check_length(source, "".join(part for part in parts if isinstance(part, str)))
        return encode_prompt(self.tokenizer, prompt)

    def prepare_chat(
        self, source: str, chat: ChatRequest, options: Options, streamed: bool
    ) -> PreparedChat:
        """The conversation core's `prepare`, with its errors laid to the field `source`."""
        self.check_length(source, chat.message_text())
        with blame(source):
            return chat.prepare(self.tokenizer, options, streamed)

    def jobs(self, source: str, requests: list[Generate], samples: int = 1) -> list[Job]:
        """`samples` jobs for each request in turn. `source` is the prompts' field."""
        jobs, context = [], self.model.context
        for request in requests:
            count, options = len(request.tokens), request.options
            if not count:
                raise invalid(source, "there are no tokens to continue")
            if count + (options.max_tokens != 0) > context:
                raise ContextExceededError(source, count, context)
            constraint = "json_schema" if options.grammar is None else "grammar"
            with blame(constraint if options.constrained else source):
                jobs += self.model.engine.prepare(request, samples)
        return jobs


@dataclass
class Service:
    """`completion` and `chat` may be the same. Only the event loop changes `preparing`."""

    completion: Served
    chat: Served
    queue: int = limits.QUEUE
    started: int = field(default_factory=lambda: int(time.time()))
    preparing: int = 0
    """Requests that have been read, and have not reached an engine yet."""

    def __post_init__(self) -> None:
        self.chat.model.engine.time_slicer = self.completion.model.engine.time_slicer

    @property
    def models(self) -> list[Served]:
        return [self.completion] if self.chat is self.completion else [self.completion, self.chat]

    @property
    def statuses(self) -> dict[str, Status]:
        return {served.name: served.model.engine.status() for served in self.models}

    @property
    def load(self) -> int:
        return self.preparing + sum(x.running + x.waiting for x in self.statuses.values())

    def pick(self, name: str, default: Served) -> Served:
        return next((served for served in self.models if served.name == name), default)

    def check_size(self, answers: int) -> None:
        """Refuse what trying again cannot help."""
        if answers > self.queue:
            raise invalid("n", f"n times the prompts is {answers}, and the limit is {self.queue}")

    def check_room(self, answers: int) -> None:
        if self.load + answers > self.queue:
            raise HttpError(429, f"the server is busy: its queue holds {self.queue} answers")
