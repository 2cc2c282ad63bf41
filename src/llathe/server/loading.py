"""Makes the service for the models that the command line asks for."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import field
from functools import partial
from pathlib import Path

from llathe.api import load
from llathe.chat import ChatDefaults
from llathe.errors import RequestError
from llathe.formats.local_models import list_models
from llathe.frozen import Frozen
from llathe.server.admission import Queue
from llathe.server.description import Description
from llathe.server.json_text import Json
from llathe.server.registry import Entry, Registry
from llathe.server.served import ServedModel
from llathe.server.service import Service
from llathe.server.survey import Survey, file_name, models_in
from llathe.text.constraint import Constraints
from llathe.text.grammars.limits import Limits

MODELS = 4
"""The most that are loaded at once, unless the command line says otherwise."""
FIRST_MODEL_ONLY = ("draft", "splitter", "lora")

Say = Callable[[str], object]


class ServiceConfig(Frozen):
    """What to serve, as plain data that can be sent to a replica on another machine.

    `settings` are arguments of `load` for every model, but for those in FIRST_MODEL_ONLY.
    `defaults` are options for requests. `others` are further models, each a source and an alias.
    With neither a `model` nor `folders`, all the models on the machine are served.
    """

    model: str | None
    chat_model: str | None
    alias: str | None
    splitter: str | None
    settings: Json
    defaults: Json
    queue: int
    warm_up: bool
    chat_defaults: ChatDefaults = field(default_factory=ChatDefaults)
    others: Sequence[tuple[str, str | None]] = ()
    folders: Sequence[Path] = ()
    most_models: int | None = MODELS
    memory_budget: int | None = None
    constraint_limits: Limits = field(default_factory=Limits)
    truncate: bool = False

    @property
    def on_demand(self) -> bool:
        """Whether models are loaded on first use, rather than at the start and for good."""
        return bool(self.others or self.folders or not self.model)


@contextmanager
def open_service(config: ServiceConfig, say: Say) -> Iterator[Service]:
    """Load or check the models, and close them at the end. `say` gets each message of a load."""
    with closing(Registry(config.most_models, config.memory_budget)) as registry:
        named, chat = _name_models(config, registry, say)
        service = Service(registry, Queue(config.queue), named, chat, defaults=config.defaults)
        if config.on_demand:
            for entry in named:  # A mistyped path, or a download, should not wait for a request.
                entry.describe()
            make = partial(_entry, config, say)
            service.refresh = Survey(registry, partial(_found, config), make).refresh
            found = ", ".join(registry.entries)
            say(f"loaded on first use: {found}" if found else "no models yet: see `llathe pull`")
        else:
            for entry in named:
                registry.install(entry, served := entry.open())
                entry.description = Description.of(served.model)
                if entry.warm_up:
                    entry.warm_up(served)
            _say_what_is_missing(service, say)
        yield service


def _name_models(
    config: ServiceConfig, registry: Registry, say: Say
) -> tuple[list[Entry], Entry | None]:
    """Register the command line's models. Return them all, and the one for chat."""
    sources: dict[str, Entry] = {}
    given = [(config.model, config.alias), *config.others, (config.chat_model, None)]
    for index, (source, alias) in enumerate(given):
        if source and source not in sources:
            # A repository's name stays whole: clients pick a prompt format by it.
            name = alias or (file_name(Path(source)) if Path(source).exists() else source)
            while name in registry.entries:
                name += "-chat" if source == config.chat_model else f"-{index + 1}"
            entry = _entry(config, say, name, source, first=not index)
            sources[source] = registry.entries[name] = entry
    return list(sources.values()), sources.get(config.chat_model or "")


def _found(config: ServiceConfig) -> Iterator[tuple[str, Path]]:
    for folder in config.folders:
        yield from models_in(folder)
    if not (config.model or config.folders):
        yield from ((model.name, model.path) for model in list_models())


def _entry(
    config: ServiceConfig, say: Say, name: str, source: str | Path, first: bool = False
) -> Entry:
    settings: Json = config.settings | {"splitter": config.splitter}
    if not first:
        settings = {key: x for key, x in settings.items() if key not in FIRST_MODEL_ONLY}

    def read() -> Description:
        return Description.read(location(), settings)

    def location() -> str | Path:
        """Once its file is known, a repository is not looked up again."""
        return entry.description.file.path if entry.description else source

    def open_model() -> ServedModel:
        start = time.perf_counter()
        with ExitStack() as stack:
            fitted: Json = {"context": entry.describe().context} if settings.get("context") else {}
            if config.on_demand:  # A progress line would be drawn over the log.
                fitted["progress"] = False
            model = stack.enter_context(load(location(), **settings | fitted))
            for note in model.notes:
                say(note)
            model.engine.constraints = Constraints(model.engine.tokenizer, config.constraint_limits)
            if config.warm_up:
                model.engine.warm_up()
            stack.pop_all()
        say(
            f"{name} | {model.backend}, {model.threads} threads | context {model.context} | "
            f"load {time.perf_counter() - start:.2f} s"
        )
        return ServedModel(name, model, config.defaults, config.chat_defaults, config.truncate)

    entry = Entry(name, read, open_model, _index_vocabulary if config.warm_up else None)
    return entry


def _index_vocabulary(served: ServedModel) -> None:
    """The first constraint would do it, and keep the GIL from every answer for most of a second."""
    if served.model.engine.generates:
        with suppress(RequestError):  # Some vocabularies cannot be constrained.
            served.model.engine.constraints.compile({"type": "null"})


def _say_what_is_missing(service: Service, say: Say) -> None:
    completion, chat = service.default("completion"), service.default("chat")
    if "completion" not in (capabilities := completion.describe().capabilities):
        return
    if "infill" not in capabilities:
        say(f"{completion.name} has no infill tokens: Tabby's requests use the prefix alone")
    if "chat" not in chat.describe().capabilities:
        say(f"{chat.name} has no chat template, so it cannot chat: see --chat-model")
