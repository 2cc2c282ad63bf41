"""Finds the draft model or the prediction head that `load`'s arguments ask for."""

import os

from llathe import models
from llathe.engine.options import whole_number
from llathe.engine.speculation.draft_model import check_vocabulary
from llathe.errors import ModelError, RequestError
from llathe.formats.checkpoint import PREDICTION_HEAD_NOTE, Checkpoint
from llathe.frozen import Frozen
from llathe.graph import Graph
from llathe.models.prediction_head import build_head, has_head, is_only_a_head
from llathe.text import Tokenizer, load_tokenizer


class Drafter(Frozen):
    """A draft model's or a head's graph, and the bytes of weights that it adds to the model's."""

    graph: Graph
    context: int
    added_bytes: int
    trunk: Graph | None = None
    """For a head: the model's graph, which now also gives its hidden rows."""


class Drafting(Frozen):
    """`load`'s arguments `draft` and `draft_max`."""

    source: str | os.PathLike[str] | None = None
    max_tokens: int | None = None

    @classmethod
    def parse(cls, source: object, max_tokens: object) -> "Drafting":
        if not isinstance(source, str | os.PathLike | None) or source == "":
            raise RequestError(
                f'draft must be a model\'s source, "mtp" or "lookup", not {source!r:.60}'
            )
        return cls(source, None if max_tokens is None else whole_number("draft_max", max_tokens, 0))

    def open(
        self,
        checkpoint: Checkpoint,
        architecture: models.Architecture,
        tokenizer: Tokenizer,
        *,
        progress: bool,
    ) -> tuple[Drafter | None, tuple[str, ...]]:
        """What drafts for a model besides look-up, if anything, and the notes for the two."""
        context, notes = architecture.context, architecture.notes
        if self.source == "lookup" or self.max_tokens == 0:
            return None, notes
        if self.source is None:
            try:
                return _head(checkpoint, checkpoint, context) if has_head(
                    checkpoint
                ) else None, notes
            except ModelError as error:  # Nobody asked for it, and the model runs without.
                return None, (*notes, f"{PREDICTION_HEAD_NOTE}: {error}")
        if self.source == "mtp":
            if not has_head(checkpoint):
                raise ModelError(
                    f"{checkpoint.path} holds no multi-token prediction head that can be run: "
                    "give the model's mtp-*.gguf or a small model as the draft"
                )
            return _head(checkpoint, checkpoint, context), notes
        draft = models.open_checkpoint(self.source, progress=progress)
        check_vocabulary(tokenizer, load_tokenizer(draft), draft.path)
        if is_only_a_head(draft):
            notes = tuple(note for note in notes if note != PREDICTION_HEAD_NOTE)
            return _head(checkpoint, draft, context), notes
        small = models.build(draft)
        size = sum(draft.tensors[name].nbytes for name in small.tensors)
        return Drafter(small.graph, min(context, small.context), size), notes


def _head(checkpoint: Checkpoint, head: Checkpoint, context: int) -> Drafter:
    graph, trunk = (
        build_head(checkpoint, head, context),
        models.build(checkpoint, context, "tokens"),
    )
    added = (x for name, x in head.tensors.items() if name not in checkpoint.tensors)
    return Drafter(graph, context, sum(tensor.nbytes for tensor in added), trunk.graph)
