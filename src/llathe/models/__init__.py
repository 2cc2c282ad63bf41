"""Model families: each is one module here, with its names, its tensors and its forward pass."""

import os
from importlib import import_module
from pkgutil import iter_modules

from llathe.errors import ModelError
from llathe.formats.checkpoint import PREDICTION_HEAD_NOTE, Checkpoint
from llathe.formats.fields import Fields
from llathe.formats.source import open_source
from llathe.frozen import Frozen
from llathe.graph import Graph, Rows
from llathe.models.family import FAMILIES, MODEL_TYPES, SETTLERS
from llathe.models.prediction_head import has_head, is_only_a_head
from llathe.models.transformer import Transformer

__all__ = ["FAMILIES", "Architecture", "build", "open_checkpoint"]

# A family registers itself when its module is imported.
for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")


class Architecture(Frozen):
    """A model's graph, its context length in tokens, and the notes to show its user."""

    graph: Graph
    context: int
    family: str
    notes: tuple[str, ...]
    tensors: frozenset[str] = frozenset()
    """The names of the checkpoint's tensors that the graph uses."""
    layers: int = 0
    generates: bool = True
    """Whether the graph ends in logits. An embedder's ends in a vector, a reranker's in scores."""


def open_checkpoint(source: str | os.PathLike[str], *, progress: bool = False) -> Checkpoint:
    """Open a GGUF file, a Hugging Face folder of any known family, or either from the hub."""
    checkpoint = open_source(source, MODEL_TYPES, progress=progress)
    family = str(checkpoint.metadata.get("general.architecture"))
    if settle := SETTLERS.get(family):
        return settle(checkpoint, Fields(checkpoint.metadata, str(checkpoint.path), f"{family}."))
    return checkpoint


def build(
    checkpoint: Checkpoint, context: int | None = None, hidden: Rows | None = None
) -> Architecture:
    """Check every hyperparameter and shape, and build the graph. No matrix is read.

    `hidden` is as for `Graph.of`.
    """
    if not checkpoint.tensors:
        raise ModelError(f"{checkpoint.path} holds no weights")
    family = Fields(checkpoint.metadata, str(checkpoint.path)).text("general.architecture")
    if family not in FAMILIES:
        raise ModelError(
            f"{checkpoint.path}: the family {family!r} is not supported; "
            f"these are: {', '.join(sorted(FAMILIES))}"
        )
    model = Transformer(checkpoint, family, context)
    if model.declares_head and is_only_a_head(checkpoint):
        raise ModelError(f"{checkpoint.path} is only a prediction head: give it as a model's draft")
    if model.declares_head and not has_head(checkpoint):
        model.notes.append(PREDICTION_HEAD_NOTE)
    graph = Graph.of(FAMILIES[family](model), hidden)
    if unused := model.unused():
        model.notes.append(f"unused tensors: {', '.join(unused)}")
    notes, used = tuple(model.notes), frozenset(model.used)
    return Architecture(graph, model.context, family, notes, used, model.depth, model.generates)
