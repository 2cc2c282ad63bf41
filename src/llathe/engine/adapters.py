"""A model's LoRA adapters: how `load` takes them, and how a request chooses among them.

    adapters = Adapters.parse(lora)                         # Before any download.
    checkpoint = adapters.apply(checkpoint, progress=False)  # Before `models.build`.
    build_engine(..., adapters=adapters)

A request's `lora` is a name, {name: scale}, False for none, or None for the defaults.
"""

import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from llathe.engine.options import scale_of
from llathe.errors import ModelError, RequestError
from llathe.formats.adapted import Update, adapted
from llathe.formats.checkpoint import Checkpoint
from llathe.formats.source import locate
from llathe.frozen import Frozen
from llathe.graph import Graph
from llathe.models import build
from llathe.models.family import MODEL_TYPES
from llathe.models.transformer import Transformer

Source = str | os.PathLike[str]
Lora = Source | Mapping[str, Source] | list[Source | tuple[Source, float]] | None
"""One adapter, which applies by default; adapters by name, which apply where a request names them;
or a list of adapters, each perhaps with a scale, which all apply by default, as in llama.cpp.
"""


class Adapter(NamedTuple):
    """`scale` is for requests that make no choice."""

    name: str
    source: Source
    scale: float


class Adapters(Frozen):
    loaded: tuple[Adapter, ...] = ()

    @classmethod
    def parse(cls, lora: object) -> "Adapters":
        """Check `load`'s argument. An adapter without a name is called after its file."""
        if isinstance(lora, Mapping):
            if not all(isinstance(name, str) and name for name in lora):
                raise RequestError("an adapter's name must be a string that is not empty")
            return cls(tuple(Adapter(name, _source(x), 0.0) for name, x in lora.items()))
        loaded: dict[str, Adapter] = {}
        for item in lora if isinstance(lora, list) else [] if lora is None else [lora]:
            source, scale = item if isinstance(item, tuple) and len(item) == 2 else (item, 1.0)
            path = _source(source)
            name = Path(path).absolute().name.removesuffix(".gguf")
            while name in loaded:
                name += f"-{len(loaded)}"
            loaded[name] = Adapter(name, path, scale_of(name, scale))
        return cls(tuple(loaded.values()))

    @property
    def names(self) -> list[str]:
        return [adapter.name for adapter in self.loaded]

    def scales(self, choice: Mapping[str, float] | None) -> tuple[float, ...]:
        """Each adapter's scale for a request's choice, or nothing if they are all zero."""
        for name in choice or ():
            if name not in self.names:
                known = f"choose from {', '.join(self.names)}" if self.loaded else "none is loaded"
                raise RequestError(f"there is no adapter {name!r:.60}: {known}")
        scales = tuple(x.scale if choice is None else choice.get(x.name, 0.0) for x in self.loaded)
        return scales if any(scales) else ()

    def apply(self, base: Checkpoint, *, progress: bool = False) -> Checkpoint:
        """The checkpoint with the adapters' updates on its matrices."""
        if not self.loaded:
            return base
        from llathe.formats.lora import read_adapter

        family = build(base).family
        keys = {key.removeprefix(f"{family}."): base.metadata[key] for key in base.metadata}
        keys["attention.key_length"] = Transformer(base, family, None).head_size
        tensors, updates = dict(base.tensors), defaultdict[str, list[Update]](list)
        for index, (_, source, _) in enumerate(self.loaded):
            try:
                path = locate(source, progress=progress)
                for name, down, up, scale in read_adapter(path, base, MODEL_TYPES[family], keys):
                    if name == "token_embd.weight":
                        raise ModelError("embeddings cannot be adapted: merge it into the model")
                    if name == "output.weight" and name not in tensors:  # Only that side changes.
                        name = "token_embd.weight"
                    if name not in tensors:
                        raise ModelError(f"the model has no {name}")
                    update = Update(index, name, down.floats(), up.floats(), scale)
                    if not (np.isfinite(update.down).all() and np.isfinite(update.up).all()):
                        raise ModelError(f"its matrices for {name} hold NaN or infinity")
                    updates[name].append(update)
                    tensors[name] = adapted(base.tensors[name], *updates[name])
            except (ModelError, OSError) as error:
                raise ModelError(f"cannot use the adapter {source}: {error}") from None
        checkpoint = replace(base, tensors=tensors)
        self._check_applied(build(checkpoint).graph, updates)
        return checkpoint

    def _check_applied(self, graph: Graph, updates: Mapping[str, list[Update]]) -> None:
        for name in updates.keys() - {update.name for update in graph.updates}:
            source = self.loaded[updates[name][0].adapter].source
            raise ModelError(f"cannot use the adapter {source}: {name} is no plain linear layer")


def _source(source: object) -> Source:
    if not isinstance(source, str | os.PathLike) or not source:
        raise RequestError(f"an adapter must be a GGUF file or a PEFT folder, not {source!r:.60}")
    return source
