"""A checkpoint's logits, straight from the graph and a back end with no engine between."""

from support.gpu import GPUS, open_gpu

from llathe.backends import Settings, open_backend
from llathe.graph import Batch, Span
from llathe.models import build


def exact_logits(checkpoint, tokens, *, device="reference", context=None):
    """float32 [len(tokens), vocabulary], with neither activations nor the cache rounded."""
    architecture = build(checkpoint, context)
    backend = open_gpu(device) if device in GPUS else open_backend(device, 1)
    pages = -(-len(tokens) // backend.page_size)
    settings = Settings(architecture.context, pages, len(tokens), compute="f32", kv="f32")
    with backend.compile(architecture.graph, settings) as program:
        return program.run(Batch.of([Span(tokens, 0, range(pages), len(tokens))]))
