"""Loads and warms up the models that the command line asks for."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llathe.api import Model, load
from llathe.chat import ChatDefaults
from llathe.server.bodies import Json
from llathe.server.service import ServedModel, Service


@dataclass(frozen=True)
class ServiceConfig:
    """What to serve, as plain data that can be sent to a replica on another machine.

    `settings` are arguments of `load` for both models, but for `draft`, which is the first's.
    `defaults` are options for requests.
    """

    model: str
    chat_model: str | None
    alias: str | None
    splitter: str | None
    settings: Json
    defaults: Json
    queue: int
    warm_up: bool
    chat_defaults: ChatDefaults = field(default_factory=ChatDefaults)


@contextmanager
def open_service(config: ServiceConfig, say: Callable[[str], object]) -> Iterator[Service]:
    """Load the models, and close them at the end. `say` gets each start-up message."""
    with ExitStack() as stack:

        def open_model(source: str, name: str, **own: Any) -> ServedModel:
            start = time.perf_counter()
            model = stack.enter_context(load(source, **config.settings | own))
            for note in model.notes:
                say(note)
            if config.warm_up:
                _warm_up(model)
            say(
                f"{name} | {model.backend}, {model.threads} threads | context {model.context} | "
                f"load {time.perf_counter() - start:.2f} s"
            )
            return ServedModel(name, model, config.defaults, config.chat_defaults)

        name = config.alias or _name(config.model)
        chat = completion = open_model(config.model, name, splitter=config.splitter)
        if config.chat_model and config.chat_model != config.model:
            name = _name(config.chat_model)
            name += "-chat" * (name == completion.name)
            chat = open_model(config.chat_model, name, draft=None)
        if not completion.supports_infill:
            say(f"{completion.name} has no infill tokens: Tabby's requests use the prefix alone")
        if not chat.tokenizer.has_chat_template:
            say(f"{chat.name} has no chat template, so it cannot chat: see --chat-model")
        yield Service(completion, chat, config.queue)


def _name(source: str) -> str:
    """A model's default name. A repository's stays whole: clients pick a prompt format by it."""
    path = Path(source)
    return path.absolute().name.removesuffix(".gguf") if path.exists() else source


def _warm_up(model: Model) -> None:
    """Compile the kernels for each small batch size now, so that no request's step stalls."""
    model.tokenize("The tokenizer, too, builds its tables when it is first used.")
    for rows in (*range(1, 10), 32):
        model.logits([0] * min(rows, model.context))
