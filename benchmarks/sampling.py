"""What it costs to turn a row of logits into text, on a large vocabulary.

    python benchmarks/sampling.py ggml-vocab-qwen2.gguf

The first line is the default sampler and the text stream, with a stop string. The others are all
that the engine does with a row, which adds the check for NaN, the look-up for speculation and the
event. A vocabulary-only GGUF is enough, as the rows are random. For the cold figures, the
processor's caches are swept before each row is written, as a step sweeps them.
"""

import argparse
import sys
import time
from statistics import median

import numpy as np

from llathe.engine.jobs import Generation
from llathe.engine.options import Options
from llathe.engine.requests import Generate
from llathe.engine.sampling.sampler import Sampler
from llathe.models import open_checkpoint
from llathe.text import TextStream, load_tokenizer

SWEPT_BYTES = 128 << 20
STOP = "the end of it all"
SETTINGS = {
    "default": {},
    "greedy": {"temperature": 0},
    "penalties": {"repeat_penalty": 1.1, "frequency_penalty": 0.1},
    "5 top logprobs": {"top_logprobs": 5},
    "top-p without top-k": {"top_k": 0},
    "Mirostat 2": {"mirostat": 2},
}


def sampler_and_text(tokenizer):
    sampler, text = Sampler(Options(seed=0)), TextStream(tokenizer, [STOP])
    return lambda rows: text.push(sampler.sample(rows[0]))


def whole_job(tokenizer, prompt, options):
    request = Generate(prompt, Options.parse({"seed": 0, "stop": STOP, **options}), streamed=True)
    job = Generation(request, tokenizer, sys.maxsize, None)

    def accept(rows):
        job.next_output += job.process_logits(rows)

    return accept


def measure(tokenizer, count, swept_bytes):
    """The seconds that each token takes, by line of the table. The lines take turns."""
    random, swept = np.random.default_rng(0), np.ones(swept_bytes // 8, np.int64)
    prompt = random.integers(0, tokenizer.size, 2000).tolist()
    lines = {"default sampling and text": sampler_and_text(tokenizer)}
    lines |= {f"all, {name}": whole_job(tokenizer, prompt, x) for name, x in SETTINGS.items()}
    seconds = {name: [] for name in lines}
    for _ in range(count):
        for name, take in lines.items():
            # A row for each line, or the first would decode each token for the others.
            logits = 3 * random.standard_normal((1, tokenizer.size), np.float32)
            logits[0, list(tokenizer.end_tokens)] = -20
            swept.sum()
            rows = logits.copy()
            start = time.perf_counter()
            take(rows)
            seconds[name].append(time.perf_counter() - start)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("-n", "--tokens", type=int, default=200)
    arguments = parser.parse_args()
    tokenizer = load_tokenizer(open_checkpoint(arguments.model))

    warm, cold = (measure(tokenizer, arguments.tokens, size) for size in (0, SWEPT_BYTES))
    print(f"| {tokenizer.size:,} tokens | warm, median ms | cold, median ms |\n|---|---|---|")
    for name in warm:
        print(f"| {name} | {1000 * median(warm[name]):.2f} | {1000 * median(cold[name]):.2f} |")


if __name__ == "__main__":
    main()
