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


def divergences(checkpoint, tokens, sizes):
    """For each token of steps of these sizes, the GPU's KL divergence from the CPU's f32."""
    graph, logs = build(checkpoint).graph, []
    for settings in ({"compute": "f32"}, {"device": "gpu"}):
        with compile_graph(graph, **settings) as program:
            logits = run_in_chunks(program, tokens, sizes).astype(float)
        logs.append(logits - np.logaddexp.reduce(logits, 1, keepdims=True))
    return (np.exp(logs[0]) * (logs[0] - logs[1])).sum(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+")
    parser.add_argument("-f", "--file", type=Path, required=True, help="the text")
    parser.add_argument("-p", "--n-prompt", type=int, default=128)
    parser.add_argument("-n", "--n-gen", type=int, default=8)
    given = parser.parse_args()
    print("| file | mean KL | largest KL |\n|---|--:|--:|")
    for source in given.models:
        checkpoint = open_checkpoint(source)
        tokens = load_tokenizer(checkpoint).encode(read_text_file(given.file))
        kl = divergences(checkpoint, tokens, [given.n_prompt] + [1] * given.n_gen)
        print(f"| {Path(source).stem} | {kl.mean():.1e} | {kl.max():.1e} |", flush=True)


if __name__ == "__main__":
    main()
