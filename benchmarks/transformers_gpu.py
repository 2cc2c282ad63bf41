"""transformers on the tests of `llathe bench --suite`, with the shapes of a Llama-like model.

    python benchmarks/transformers_gpu.py model.gguf --device cuda

Weights and cached keys are random half floats, which take as long as real ones. As in `bench`,
prompts go in steps of 512 tokens, and logits are wanted for the last token only and come back to
the host. This needs the oracle extra, with a build of torch for the GPU.
"""

import argparse
import time
from statistics import fmean, stdev

import torch
import transformers

from llathe.graph import GatedLinear
from llathe.measure.bench import SUITE, label
from llathe.models import build, open_checkpoint

STEP = 512


def config_of(source, context):
    graph = build(open_checkpoint(source)).graph
    attention = graph.attentions[0]
    return transformers.LlamaConfig(
        vocab_size=graph.logits.width,
        hidden_size=graph.nodes[0].width,
        intermediate_size=next(n.width for n in graph.nodes if isinstance(n, GatedLinear)),
        num_hidden_layers=len(graph.attentions),
        num_attention_heads=attention.heads,
        num_key_value_heads=attention.kv_heads,
        head_dim=attention.head_size,
        max_position_embeddings=context,
    )


@torch.inference_mode()
def tokens_per_second(model, work):
    config, cache = model.config, transformers.DynamicCache()
    shape = (2, 1, config.num_key_value_heads, work.depth, config.head_dim)
    for layer in range(config.num_hidden_layers if work.depth else 0):
        cache.update(*torch.randn(shape, dtype=model.dtype, device=model.device), layer)
    steps = [min(STEP, work.prompt - done) for done in range(0, work.prompt, STEP)]
    torch.ones(1, device=model.device).cpu()  # Waits for the cache.
    start = time.perf_counter()
    for count in steps + [1] * work.generated:
        tokens = torch.randint(config.vocab_size, (1, count)).to(model.device)
        model(tokens, None, None, cache, logits_to_keep=1).logits.cpu()  # Its keyword has changed.
    return (work.prompt + work.generated) / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="read for its shapes only")
    parser.add_argument("--device", default="cuda", help="torch's name for it, such as mps")
    parser.add_argument("--dtype", default="float16")
    parser.add_argument("-r", "--repetitions", type=int, default=5)
    given = parser.parse_args()
    config = config_of(given.model, max(w.depth + w.prompt + w.generated for w in SUITE))
    with torch.device(given.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=given.dtype).eval()
    print("| test | t/s |\n|---|--:|")
    for work in SUITE:
        _, *speeds = (tokens_per_second(model, work) for _ in range(1 + given.repetitions))
        name = label({"n_prompt": work.prompt, "n_gen": work.generated, "n_depth": work.depth})
        spread = stdev(speeds) if len(speeds) > 1 else 0
        print(f"| {name} | {fmean(speeds):.2f} ± {spread:.2f} |", flush=True)


if __name__ == "__main__":
    main()
