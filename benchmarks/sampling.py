"""What it costs to turn a row of logits into text, on a large vocabulary.

    python benchmarks/sampling.py ggml-vocab-qwen2.gguf

The first lines are the sampler alone, beside one NumPy pass over the row. The others are all that
the engine does with a row, which adds the text, a stop string, the look-up for speculation and the
event. A vocabulary-only GGUF is enough, as the rows are random. For the cold figures, the
processor's caches are swept before each row is written, as a step sweeps them. In a batch, 32 rows
are written after one sweep, and the time is for each.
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
from llathe.text import load_tokenizer

SWEPT_BYTES = 128 << 20
STOP = "the end of it all"
BATCH = 32
NUCLEUS = {"top_k": 0, "min_p": 0}
SAMPLERS = {"default": {}, "greedy": {"temperature": 0}, "top-p alone": NUCLEUS}
SETTINGS = {
    "default": {},
    "greedy": {"temperature": 0},
    "penalties": {"repeat_penalty": 1.1, "frequency_penalty": 0.1},
    "5 top logprobs": {"top_logprobs": 5},
    "ignore_eos": {"ignore_eos": True},
    "DRY": {"dry_multiplier": 0.8},
    "Mirostat 2": {"mirostat": 2},
}


def sampler_alone(options):
    sampler = Sampler(Options(seed=0, **options))
    return lambda rows: sampler.sample(rows[0])


def whole_job(tokenizer, prompt, options):
    request = Generate(prompt, Options.parse({"seed": 0, "stop": STOP, **options}), streamed=True)
    job = Generation(request, tokenizer, sys.maxsize, None)

    def accept(rows):
        job.next_output += job.process_logits(rows)

    return accept


def measure(tokenizer, count, swept_bytes, batch, spread):
    """The seconds that each token takes, by line of the table. The lines take turns."""
    random, swept = np.random.default_rng(0), np.ones(swept_bytes // 8, np.int64)
    prompt = random.integers(0, tokenizer.size, 2000).tolist()
    lines = {"one pass": np.max} | {name: sampler_alone(x) for name, x in SAMPLERS.items()}
    lines |= {f"all, {name}": whole_job(tokenizer, prompt, x) for name, x in SETTINGS.items()}
    seconds = {name: [] for name in lines}
    for _ in range(count):
        for name, take in lines.items():
            # A row for each line, or the first would decode each token for the others.
            logits = spread * random.standard_normal((batch, 1, tokenizer.size), np.float32)
            logits[..., list(tokenizer.end_tokens)] = -20
            swept.sum()
            rows = logits.copy()
            start = time.perf_counter()
            for row in rows:
                take(row)
            seconds[name].append((time.perf_counter() - start) / batch)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("-n", "--tokens", type=int, default=200)
    parser.add_argument("--spread", type=float, default=3, help="of the logits; 0.1 is flat")
    arguments = parser.parse_args()
    tokenizer = load_tokenizer(open_checkpoint(arguments.model))

    count = arguments.tokens
    cases = (count, 0, 1), (count, SWEPT_BYTES, 1), (1 + count // BATCH, SWEPT_BYTES, BATCH)
    columns = [measure(tokenizer, *case, arguments.spread) for case in cases]
    print(f"| {tokenizer.size:,} tokens, median µs | warm | cold | in a batch |\n|---|--:|--:|--:|")
    for name in columns[0]:
        print(f"| {name} |", *(f"{1e6 * median(column[name]):.0f} |" for column in columns))


if __name__ == "__main__":
    main()
