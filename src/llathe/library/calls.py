"""Turns a method's prompt and options into the engine's jobs, and their events into its results."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol, Self, cast, get_origin

import numpy as np

from llathe.chat import ChatRequest, Content, Part, PreparedChat, read_tool_choice
from llathe.chat.choices import one_of
from llathe.chat.parts import whole_calls, with_parts
from llathe.engine.engine import Engine
from llathe.engine.jobs import Job
from llathe.engine.options import Options
from llathe.engine.requests import Completion, Event, Generate, Token
from llathe.errors import RequestError
from llathe.frozen import Frozen
from llathe.library.options import ChatControls

if TYPE_CHECKING:
    from llathe.library.schemas import AnswerType

Prompt = str | Sequence[int]


class Loaded(Protocol):
    """A model. Its engine stops when it is dropped, so a recipe holds on to all of it."""

    engine: Engine
    sampling: dict[str, Any]


class Recipe:
    """The options of a call to `generate`, checked once for any number of prompts."""

    prompts_name = "prompts"

    def __init__(self, model: Loaded, given: Mapping[str, Any]) -> None:
        if not model.engine.generates:
            raise RequestError("the model generates no text: it is for embed or for rerank")
        self.model, self.engine, self.given = model, model.engine, dict(given)
        self.answer_type: AnswerType | None = None
        given = self._engine_options()
        schema = given.get("json_schema")
        if (choices := given.pop("choices", None)) is not None:
            if schema is not None or given.get("grammar") is not None:
                raise RequestError("choices cannot go with json_schema or grammar")
            given["grammar"] = one_of(choices)
        elif isinstance(schema, type) or get_origin(schema):
            from llathe.library.schemas import answer_type

            self.answer_type = answer_type(schema)
            given["json_schema"] = self.answer_type.schema
        self.options = Options.parse(given, model.sampling)

    def overridden(self, own: object) -> Self:
        """This recipe with one prompt's `own` options."""
        if not isinstance(own, Mapping):
            raise RequestError(f"each must give a dict of options, not {own!r:.60}")
        return type(self)(self.model, {**self.given, **own}) if own else self

    def call(self, prompt: object, *, streamed: bool = False) -> "Call":
        return self.calls(prompt, 1, streamed=streamed)[0]

    def calls(self, prompt: object, samples: int, *, streamed: bool = False) -> list["Call"]:
        """A call for each sample. This tokenizes and compiles, so keep it off an event loop."""
        request, chat = self._request(prompt, streamed)
        return [Call(self, job, chat) for job in self.engine.prepare(request, samples)]

    def encode(self, prompt: object) -> list[int]:
        """The ids after which the answer comes."""
        encode = self.engine.tokenizer.encode_prompt
        return encode(prompt) if isinstance(prompt, str) else token_ids(prompt)

    def _engine_options(self) -> dict[str, Any]:
        return dict(self.given)

    def _request(self, prompt: object, streamed: bool) -> tuple[Generate, PreparedChat | None]:
        return Generate(self.encode(prompt), self.options, streamed), None


class ChatRecipe(Recipe):
    """The same for `chat`, whose prompts are lists of messages."""

    prompts_name = "conversations"

    def __init__(self, model: Loaded, given: Mapping[str, Any]) -> None:
        given = {**given, "tools": _described(given.get("tools"))}
        super().__init__(model, given)
        controls = {name: x for name, x in given.items() if name in _CONTROLS and x is not None}
        controls["tool_choice"] = read_tool_choice(controls.get("tool_choice", "auto"))
        self._controls = controls

    def encode(self, prompt: Any) -> list[int]:
        return ChatRequest(prompt, **self._controls).answer_prompt(self.engine.tokenizer)

    def _engine_options(self) -> dict[str, Any]:
        return {name: x for name, x in self.given.items() if name not in _CONTROLS}

    def _request(self, prompt: Any, streamed: bool) -> tuple[Generate, PreparedChat]:
        request = ChatRequest(prompt, **self._controls)
        chat = request.prepare(self.engine.tokenizer, self.options, streamed)
        return chat.request, chat


_CONTROLS = ChatControls.__optional_keys__


def recipe_for(model: Loaded, prompt: object, given: Mapping[str, Any]) -> Recipe:
    """The recipe of a method that takes either a prompt or messages."""
    match prompt:
        case [Mapping(), *_]:
            return ChatRecipe(model, given)
    return Recipe(model, given)


class Call(Frozen):
    """One answer's job, which has not been started, and the means to read it."""

    recipe: Recipe
    job: Job
    chat: PreparedChat | None = None

    def result(self, events: Sequence[Event]) -> Completion:
        """What the caller gets, from the events of a job that was not streamed."""
        completion = cast("Completion", events[-1])
        return self.typed(self.chat.parse(completion) if self.chat else completion)

    def typed(self, completion: Completion) -> Completion:
        """`completion` with `parsed` set, if its schema was a type and it is not a tool call."""
        answer_type = self.recipe.answer_type
        if answer_type is None or completion.tool_calls:
            return completion
        return replace(completion, parsed=answer_type.parse(completion))


class PartReader:
    """Reads a streamed call's events as parts. A plain prompt's are all Content."""

    def __init__(self, call: Call) -> None:
        self._call, self._parser = call, call.chat.parser() if call.chat else None
        self._parts: list[Part] = []

    def read(self, event: Event) -> list[Part]:
        """The parts that `event` makes certain, with calls only whole."""
        parts: list[Part]
        if isinstance(event, Token):
            if not event.text:
                return []
            parts = self._parser.push(event.text) if self._parser else [Content(event.text)]
        else:
            self._completion = cast("Completion", event)
            parts = self._parser.flush() if self._parser else []
        self._parts += (parts := whole_calls(parts))
        return parts

    def result(self) -> Completion:
        """What the caller gets, once every event has been read."""
        return self._call.typed(with_parts(self._completion, self._parts))


def answer_text(parts: list[Part]) -> list[str]:
    """What `stream` gives of a reply's parts: neither reasoning nor calls."""
    return [part.text for part in parts if isinstance(part, Content)]


def token_ids(ids: object) -> list[int]:
    ids = ids.tolist() if isinstance(ids, np.ndarray) else ids
    if not isinstance(ids, list | tuple | range):
        raise RequestError(f"token ids must be a list of whole numbers, not {type(ids).__name__}")
    return list(ids)


def _described(tools: object) -> object:
    """`tools` with a description in place of each function."""
    if not isinstance(tools, list | tuple) or not any(map(callable, tools)):
        return tools
    from llathe.library.schemas import describe_tool

    return [describe_tool(tool) if callable(tool) else tool for tool in tools]
