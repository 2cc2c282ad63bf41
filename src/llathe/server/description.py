"""What clients and the registry need to know of a model. It is read without loading the weights."""

from pathlib import Path
from typing import Literal, Self

from llathe import models
from llathe.api import Model
from llathe.backends import Settings
from llathe.backends.capacity import WORKING_BYTES
from llathe.engine.adapters import Adapter, Adapters
from llathe.engine.loading import read_checkpoint, weight_bytes
from llathe.engine.sampling.model_defaults import model_defaults
from llathe.engine.state.sizing import cache_budget
from llathe.formats.checkpoint import FileSummary
from llathe.formats.fields import Fields
from llathe.formats.pooling import Pooling
from llathe.frozen import Frozen
from llathe.graph import Graph
from llathe.server.json_text import Json
from llathe.text import Tokenizer, load_tokenizer
from llathe.text.infill import supports_infill

Capability = Literal["completion", "chat", "infill", "embedding", "rerank"]


class Description(Frozen):
    """`texts` are the first and last tokens, spelled out, and the chat template. `memory` is the
    bytes that the loaded model holds while it is idle, and 0 if they have not been reckoned.
    """

    capabilities: tuple[Capability, ...]
    context: int
    vocabulary: int
    file: FileSummary
    texts: Json
    adapters: tuple[Adapter, ...]
    memory: int

    @classmethod
    def of(cls, model: Model) -> Self:
        engine, file = model.engine, model.file
        able = _capabilities(engine.tokenizer, file, engine.generates)
        texts, adapters = _texts(engine.tokenizer), engine.adapters.loaded
        return cls(able, model.context, engine.tokenizer.size, file, texts, adapters, 0)

    @classmethod
    def read(cls, source: str | Path, settings: Json) -> Self:
        """Of what `load(source, **settings)` would give. A file that it would refuse fails here."""
        progress = settings.get("progress", False)
        checkpoint = read_checkpoint(source, settings.get("quant"), progress=progress)
        adapters = Adapters.parse(settings.get("lora"))
        checkpoint = adapters.apply(checkpoint, progress=progress)
        architecture = models.build(checkpoint)
        context = settings.get("context") or architecture.context
        if not architecture.generates:  # One -c serves a chat model and a small embedder.
            trained = checkpoint.metadata[f"{architecture.family}.context_length"]
            context = min(context, int(trained))
        overrides = {name: settings.get(name) for name in ("splitter", "chat_template")}
        tokenizer = load_tokenizer(checkpoint, **overrides)
        weights = weight_bytes(checkpoint)
        if settings.get("draft") not in (None, "mtp", "lookup"):
            weights += weight_bytes(read_checkpoint(settings["draft"], None, progress=progress))
        cache = _cache_bytes(architecture.graph, settings, weights)
        memory = weights + min(weights // 2, WORKING_BYTES) + cache
        able = _capabilities(tokenizer, file := checkpoint.summary(), architecture.generates)
        return cls(able, context, tokenizer.size, file, _texts(tokenizer), adapters.loaded, memory)

    @property
    def weights(self) -> int:
        return sum(self.file.types.values())

    @property
    def sampling(self) -> Json:
        """The options that the model recommends."""
        return model_defaults(self.file.metadata)[0]


def _capabilities(
    tokenizer: Tokenizer, file: FileSummary, generates: bool
) -> tuple[Capability, ...]:
    if not generates:
        settings = Fields(file.metadata, "the model", f"{file.metadata['general.architecture']}.")
        return ("rerank",) if Pooling.of(settings) is Pooling.RANK else ("embedding",)
    able: dict[Capability, bool] = {
        "completion": True,
        "chat": tokenizer.has_chat_template,
        "infill": supports_infill(tokenizer),
    }
    return tuple(name for name in able if able[name])


def _texts(tokenizer: Tokenizer) -> Json:
    ends = {"bos_token": tokenizer.bos, "eos_token": tokenizer.eos}
    spelled = {key: None if id is None else tokenizer.decode([id]) for key, id in ends.items()}
    return spelled | {"chat_template": tokenizer.chat_template or ""}


def _cache_bytes(graph: Graph, settings: Json, weights: int) -> int:
    """The size of the prefix cache once it is full."""
    if graph.needs_whole_texts:
        return 0
    sizes = Settings(1, 1, kv=settings.get("kv", "f16"))
    budget = cache_budget(graph, sizes, 1, settings.get("cache_mib"), weights)
    return budget.pages * sizes.bytes_per_position(graph) + budget.snapshots * graph.slot_bytes
