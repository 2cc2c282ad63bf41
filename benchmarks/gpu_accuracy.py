"""How far the GPU's predictions are from those of the CPU's `compute="f32"`.

    python benchmarks/gpu_accuracy.py smol-*.gguf -f text.txt -p 128 -n 8

The text's first tokens go in as a prompt, and the next are decoded one by one.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

from llathe.cli.text_file import read_text_file
from llathe.models import build, open_checkpoint
from llathe.text import load_tokenizer

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.graphs import compile_graph, run_in_chunks

CONTENDERS = {
    "GPU": {"device": "gpu"},
    "GPU, int8": {"device": "gpu", "compute": "int8"},
    "CPU, int8": {"compute": "int8"},
}


def log_probabilities(graph, tokens, sizes, **settings):
    with compile_graph(graph, **settings) as program:
        logits = run_in_chunks(program, tokens, sizes).astype(float)
    return logits - np.logaddexp.reduce(logits, 1, keepdims=True)


def divergences(checkpoint, tokens, sizes):
    """The mean KL divergence of each of CONTENDERS from the CPU's f32, in steps of these sizes."""
    graph = build(checkpoint).graph
    exact = log_probabilities(graph, tokens, sizes, compute="f32")
    for settings in CONTENDERS.values():
        logs = log_probabilities(graph, tokens, sizes, **settings)
        yield (np.exp(exact) * (exact - logs)).sum(1).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+")
    parser.add_argument("-f", "--file", type=Path, required=True, help="the text")
    parser.add_argument("-p", "--n-prompt", type=int, default=128)
    parser.add_argument("-n", "--n-gen", type=int, default=8)
    given = parser.parse_args()
    print(f"| file | {' | '.join(CONTENDERS)} |\n|---|{'--:|' * len(CONTENDERS)}")
    for source in given.models:
        checkpoint = open_checkpoint(source)
        tokens = load_tokenizer(checkpoint).encode(read_text_file(given.file))
        kl = divergences(checkpoint, tokens, [given.n_prompt] + [1] * given.n_gen)
        print(f"| {Path(source).stem} | {' | '.join(f'{x:.1e}' for x in kl)} |", flush=True)


if __name__ == "__main__":
    main()
