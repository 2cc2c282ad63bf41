"""A multi-token prediction head: one block that predicts the token after the next."""

from dataclasses import replace

from llathe.errors import ModelError
from llathe.formats.checkpoint import Checkpoint
from llathe.formats.fields import Fields
from llathe.graph import Concatenate, Embed, Graph, Input, Node
from llathe.models.block import Block
from llathe.models.family import HEAD_LAYERS
from llathe.models.transformer import Transformer


def has_head(checkpoint: Checkpoint) -> bool:
    """Whether it holds a head that its family can run. A file may declare one that it lacks."""
    projections = (name.endswith(".nextn.eh_proj.weight") for name in checkpoint.tensors)
    return _family(checkpoint) in HEAD_LAYERS and any(projections)


def is_only_a_head(checkpoint: Checkpoint) -> bool:
    """Whether it is a head without its trunk, as an `mtp-*.gguf` is."""
    return has_head(checkpoint) and not any(n.startswith("blk.0.") for n in checkpoint.tensors)


def build_head(trunk: Checkpoint, head: Checkpoint, context: int) -> Graph:
    """The graph of the head in `head`, which may be `trunk` itself.

    It takes token t + 1 with the trunk's normed hidden row at t, and gives the logits of token
    t + 2. Its own normed row is its second result, and can stand in for the trunk's next.
    """
    if (family := _family(head)) != _family(trunk):
        raise ModelError(f"{head.path} is a head for {family}, and the model is {_family(trunk)}")
    # A separate file has copies of the trunk's embeddings and output, which need not be loaded.
    tensors = {name: x for name, x in trunk.tensors.items() if not name.startswith("blk.")}
    tensors |= {name: x for name, x in head.tensors.items() if name.startswith("blk.")}
    model = Transformer(replace(head, tensors=tensors), family, context)
    own = Transformer(trunk, family, context)
    if (model.depth, model.width) != (own.depth, own.width):
        raise ModelError(
            f"{head.path} is a head for {model.depth} layers of width {model.width}, "
            f"and the model has {own.depth} of width {own.width}"
        )
    block = Block(model, model.depth)
    vocabulary = model.tensor("token_embd.weight", None, model.width).rows

    def name_of(part: str, default: str) -> str:
        """The head has the trunk's embeddings, last norm and output, unless it has its own."""
        return block.named(f"nextn.{part}") if block.has(f"nextn.{part}.weight") else default

    table = model.tensor(f"{name_of('embed_tokens', 'token_embd')}.weight", vocabulary, model.width)
    token = block.rms_norm(Embed(table), "nextn.enorm")
    hidden = block.rms_norm(Input(model.width), "nextn.hnorm")
    x: Node = model.linear(Concatenate(token, hidden), block.named("nextn.eh_proj"), model.width)
    x = model.rms_norm(HEAD_LAYERS[family](block, x), name_of("shared_head_norm", "output_norm"))
    output = name_of("shared_head_head", "")
    return Graph.of(model.linear(x, output, vocabulary) if output else model.logits(x), "outputs")


def _family(checkpoint: Checkpoint) -> str:
    return Fields(checkpoint.metadata, str(checkpoint.path)).text("general.architecture")
