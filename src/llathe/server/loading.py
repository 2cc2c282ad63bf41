"""From what the command line asked for to models that are ready to answer."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from llathe.api import Model, load
from llathe.server.bodies import Json
from llathe.server.service import Served, Service


@dataclass(frozen=True)
class Recipe:
    """Plain data, so that another machine can follow it.

    `settings` are arguments of `load` for both models, and `defaults` are options for requests.
    """

    model: str
    chat_model: str | None
    alias: str | None
    splitter: str | None
    settings: Json
    defaults: Json
    queue: int
    warm_up: bool


@contextmanager
def open_service(recipe: Recipe, say: Callable[[str], object]) -> Iterator[Service]:
    """`say` gets what whoever starts the server should know, a line at a time."""
    with ExitStack() as stack:

        def open_model(source: str, name: str, splitter: str | None) -> Served:
            start = time.perf_counter()
            model = stack.enter_context(load(source, splitter=splitter, **recipe.settings))
            for note in model.notes:
                say(note)
            if recipe.warm_up:
                _warm_up(model)
            say(
                f"{name} | {model.backend}, {model.threads} threads | context {model.context} | "
                f"load {time.perf_counter() - start:.2f} s"
            )
            return Served(name, model, recipe.defaults)

        name = recipe.alias or _name(recipe.model)
        chat = completion = open_model(recipe.model, name, recipe.splitter)
        if recipe.chat_model and recipe.chat_model != recipe.model:
            name = _name(recipe.chat_model)
            chat = open_model(recipe.chat_model, name + "-chat" * (name == completion.name), None)
        if not completion.fills_in:
            say(f"{completion.name} has no infill tokens: Tabby's requests use the prefix alone")
        if not chat.tokenizer.has_chat_template:
            say(f"{chat.name} has no chat template, so it cannot chat: see --chat-model")
        yield Service(completion, chat, recipe.queue)


def _name(source: str) -> str:
    """Clients choose a prompt format by the name, so a repository's is kept whole."""
    path = Path(source)
    return path.absolute().name.removesuffix(".gguf") if path.exists() else source


def _warm_up(model: Model) -> None:
    """Each small number of rows has kernels of its own, and compiling them would stall a step."""
    model.tokenize("The tokenizer, too, builds its tables when it is first used.")
    for rows in (*range(1, 9), 32):
        model.logits([0] * min(rows, model.context))
