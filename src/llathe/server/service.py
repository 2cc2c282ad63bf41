"""The models that a server holds, and the checks on a request's way to their engines."""

import time
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.metadata import version

from llathe.api import Model
from llathe.chat import ChatDefaults, ChatRequest, PreparedChat
from llathe.engine.jobs import Job
from llathe.engine.options import Options
from llathe.engine.requests import Generate
from llathe.engine.status import Status
from llathe.server import request_limits
from llathe.server.billing_header import without_billing_header
from llathe.server.bodies import Json, encode_prompt
from llathe.server.errors import ContextExceededError, HttpError, blame, invalid
from llathe.text import Tokenizer
from llathe.text.grammars.lark import Lark
from llathe.text.grammars.schema import Schema
from llathe.text.infill import supports_infill

VERSION = version("llathe")
_PIECE_CHARACTERS, _SEAM_TOKENS = 1 << 16, 128
"""Characters that are tokenized at a time, and a bound on the tokens that cutting there adds."""


@dataclass(frozen=True)
class ServedModel:
    """A loaded model and the name that clients use, with the command line's defaults."""

    name: str
    model: Model
    defaults: Json = field(default_factory=dict)
    chat_defaults: ChatDefaults = field(default_factory=ChatDefaults)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.model.engine.tokenizer

    @cached_property
    def supports_infill(self) -> bool:
        return supports_infill(self.tokenizer)

    def options(self, given: Json) -> Options:
        """The engine's options: the request's own, over the server's, over the model's."""
        return Options.parse(given, self.model.sampling | self.defaults)

    def check_length(self, source: str, text: str) -> None:
        """Refuse a text as soon as its start fills the context. Tokenizing a MiB takes a second."""
        tokens = 0
        for end in range(_PIECE_CHARACTERS, len(text), _PIECE_CHARACTERS):
            piece = text[end - _PIECE_CHARACTERS : end]
            tokens += len(self.tokenizer.encode(piece, special=True)) - _SEAM_TOKENS
            if tokens > self.model.context:
                raise ContextExceededError(source, tokens, self.model.context, counted_all=False)

    def encode(self, source: str, prompt: object) -> list[int]:
        """The token ids of a raw prompt, which came from the request's field `source`."""
        parts = prompt if isinstance(prompt, list) else [prompt]
        self.check_length(source, "".join(part for part in parts if isinstance(part, str)))
        return encode_prompt(self.tokenizer, prompt)

    def prepare_chat(
        self, source: str, chat: ChatRequest, options: Options, streamed: bool
    ) -> PreparedChat:
        """Prepare a chat whose messages came from the request's field `source`."""
        self.check_length(source, chat.message_text())
        with blame(source):
            return self._as_served(chat).prepare(self.tokenizer, options, streamed)

    def chat_prompt(self, source: str, chat: ChatRequest) -> list[int]:
        """The token ids that `prepare_chat` would give the model, however many they are."""
        with blame(source):
            return self._as_served(chat).prompt(self.tokenizer)

    def _as_served(self, chat: ChatRequest) -> ChatRequest:
        messages = without_billing_header(chat.messages)
        return self.chat_defaults.apply(replace(chat, messages=messages))

    def jobs(self, source: str, requests: list[Generate], samples: int = 1) -> list[Job]:
        """Validate `requests`, and make `samples` jobs of each. `source` is the prompts' field."""
        jobs, context = [], self.model.context
        for request in requests:
            count, options = len(request.tokens), request.options
            if not count:
                raise invalid(source, "there are no tokens to continue")
            if count + (options.max_tokens != 0) > context:
                raise ContextExceededError(source, count, context)
            with blame(_constraint_field(options) if options.constrained else source):
                jobs += self.model.engine.prepare(request, samples)
        return jobs


def _constraint_field(options: Options) -> str:
    """The request's field that a constraint came from. A chat's own grammar joins its schemas."""
    if isinstance(options.grammar, Lark):
        names = {schema.name for schema in options.grammar.schemas.values()}
        return "json_schema" if names == {Schema.name} else "tools"
    return "json_schema" if options.grammar is None else "grammar"


@dataclass
class Service:
    """A server's models, and its limit of `queue` answers that run or wait.

    `completion` and `chat` may be the same model. Only the event loop changes `preparing`.
    """

    completion: ServedModel
    chat: ServedModel
    queue: int = request_limits.QUEUE
    started: int = field(default_factory=lambda: int(time.time()))
    preparing: int = 0
    """Requests that have been read, and have not reached an engine yet."""

    def __post_init__(self) -> None:
        self.chat.model.engine.time_slicer = self.completion.model.engine.time_slicer

    @property
    def models(self) -> list[ServedModel]:
        return [self.completion] if self.chat is self.completion else [self.completion, self.chat]

    @property
    def statuses(self) -> dict[str, Status]:
        return {served.name: served.model.engine.status() for served in self.models}

    @property
    def load(self) -> int:
        """How many answers are being prepared, waiting or running."""
        return self.preparing + sum(x.running + x.waiting for x in self.statuses.values())

    def pick(self, name: str, default: ServedModel) -> ServedModel:
        """The model called `name`, or else `default`."""
        return next((served for served in self.models if served.name == name), default)

    def check_answer_count(self, answers: int) -> None:
        """Answer 400 to a request that would not fit even in an empty queue."""
        if answers > self.queue:
            raise invalid("n", f"n times the prompts is {answers}, and the limit is {self.queue}")

    def check_queue(self, answers: int) -> None:
        """Answer 429 if the queue has no room for `answers` more just now."""
        if self.load + answers > self.queue:
            raise HttpError(429, f"the server is busy: its queue holds {self.queue} answers")
