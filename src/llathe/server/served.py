"""A loaded model as the server uses it: the checks on a request's way to its engine."""

from dataclasses import field, replace
from functools import cached_property

from llathe.api import Model
from llathe.chat import ChatDefaults, ChatRequest, PreparedChat
from llathe.embedding import Embedder
from llathe.engine.jobs import Job
from llathe.engine.options import Options
from llathe.engine.requests import Generate
from llathe.frozen import Frozen
from llathe.server.billing_header import without_billing_header
from llathe.server.bodies import Json, encode_prompt
from llathe.server.errors import ContextExceededError, blame, invalid
from llathe.text import Tokenizer
from llathe.text.abandonment import stop_if_abandoned
from llathe.text.grammars.lark import Lark
from llathe.text.grammars.schema import Schema
from llathe.text.infill import supports_infill

_PIECE_CHARACTERS, _SEAM_TOKENS = 1 << 16, 128
"""Characters that are tokenized at a time, and a bound on the tokens that cutting there adds."""
_PIECE_TOKENS = 1 << 14


class ServedModel(Frozen):
    """A loaded model and the name that clients use, with the command line's defaults."""

    name: str
    model: Model
    defaults: Json = field(default_factory=dict)
    chat_defaults: ChatDefaults = field(default_factory=ChatDefaults)
    truncates: bool = False
    """Whether a text that is too long to embed is cut, unless its request says."""

    @property
    def tokenizer(self) -> Tokenizer:
        return self.model.engine.tokenizer

    @cached_property
    def supports_infill(self) -> bool:
        return supports_infill(self.tokenizer)

    @cached_property
    def embedder(self) -> Embedder:
        return Embedder(self.model.engine, self.model.file.metadata)

    def by(self, name: str) -> "ServedModel":
        """The model for a request that gives `name`. An adapter's name chooses that one alone."""
        for adapter in self.model.engine.adapters.loaded:
            if adapter.name == name != self.name:
                lora = {"lora": {name: adapter.scale or 1.0}}
                return replace(self, name=name, defaults=self.defaults | lora)
        return self

    def options(self, given: Json) -> Options:
        """The engine's options: the request's own, over the server's, over the model's.

        A request's `lora` has scales by the adapters' numbers.
        """
        if scales := given.get("lora"):
            names = dict(enumerate(self.model.engine.adapters.names))
            if not scales.keys() <= names.keys():
                raise invalid("lora", f"an id is not one of the {len(names)} in /lora-adapters")
            given = given | {"lora": {names[id]: scale for id, scale in scales.items()}}
        defaults, constraints = self.model.sampling | self.defaults, ("json_schema", "grammar")
        if any(given.get(name) is not None for name in constraints):
            defaults |= dict.fromkeys(constraints)
        return Options.parse(given, defaults)

    def check_length(self, source: str, text: str) -> None:
        """Refuse a text as soon as its start fills the context. Tokenizing a MiB takes a second."""
        tokens = 0
        for end in range(_PIECE_CHARACTERS, len(text), _PIECE_CHARACTERS):
            stop_if_abandoned()
            piece = text[end - _PIECE_CHARACTERS : end]
            tokens += len(self.tokenizer.encode(piece, special=True)) - _SEAM_TOKENS
            if tokens > self.model.context:
                raise ContextExceededError(source, tokens, self.model.context, counted_all=False)

    def encode(self, source: str, prompt: object) -> list[int]:
        """The token ids of a raw prompt, which came from the request's field `source`."""
        parts = prompt if isinstance(prompt, list) else [prompt]
        if len(parts) > self.model.context and all(type(part) is int for part in parts):
            raise ContextExceededError(source, len(parts), self.model.context)
        self.check_length(source, "".join(part for part in parts if isinstance(part, str)))
        return encode_prompt(self.tokenizer, prompt)

    def decode(self, tokens: list[int]) -> str:
        """The text of any number of ids. Joining a million pieces at once would take 80 MB."""
        tokenizer, texts, start = self.tokenizer, [], 0
        while start < len(tokens):
            stop_if_abandoned()
            end = start + _PIECE_TOKENS
            while end < len(tokens) and _may_continue(tokenizer.piece(tokens[end])):
                end += 1
            # The token before decides whether a leading space stays.
            before = tokens[max(0, start - 1) : start]
            text = tokenizer.decode(before + tokens[start:end])
            texts.append(text[len(tokenizer.decode(before)) :])
            start = end
        return "".join(texts)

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
            stop_if_abandoned()
            with blame(_constraint_field(options) if options.constrained else source):
                jobs += self.model.engine.prepare(request, samples)
        return jobs


def _may_continue(piece: bytes) -> bool:
    """Whether a character that began before this piece may go on in it, or after it."""
    return not piece or 0x80 <= piece[0] < 0xC0


def _constraint_field(options: Options) -> str:
    """The request's field that a constraint came from. A chat's own grammar joins its schemas."""
    if isinstance(options.grammar, Lark):
        names = {schema.name for schema in options.grammar.schemas.values()}
        return "json_schema" if names == {Schema.name} else "tools"
    return "json_schema" if options.grammar is None else "grammar"
