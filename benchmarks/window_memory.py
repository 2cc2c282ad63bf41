"""The KV cache's memory for one long conversation with sliding windows, and its next turn.

The model has the layers, KV heads and window of Gemma 3 1B, and is otherwise tiny.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import llathe
from llathe.graph import Cache

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.tiny import write_tiny_gemma3

LENGTH = 32768
GREEDY = {"max_tokens": 16, "temperature": 0, "ignore_eos": True}


def main():
    tokens = np.random.default_rng(0).integers(0, 256, LENGTH).tolist()
    with tempfile.TemporaryDirectory() as folder:
        shape = {"layers": 26, "heads": 1, "head_size": 256, "window": 512, "context": 2 * LENGTH}
        model = llathe.load(write_tiny_gemma3(Path(folder, "tiny.gguf"), **shape))
    with model:
        program, touched = model.engine._program, {cache: set() for cache in Cache}

        def run(batch, run=program.run):
            for cache, pages in touched.items():
                pages.update(batch.written_pages(cache, program.page_size))
            return run(batch)

        program.run = run
        prompts = {"first turn": tokens, "next turn": [*tokens, 1, 2], "edit": tokens[:-200]}
        for name, prompt in prompts.items():
            done = model.generate(prompt, **GREEDY)
            # A page of one layer, in F16.
            sizes = [
                (x.cache, 2 * x.elements_per_token * program.page_size) for x in program.states
            ]
            held = sum(size * len(touched[cache]) for cache, size in sizes) / 2**20
            whole = sum(size * len(touched[Cache.FULL]) for _, size in sizes) / 2**20
            print(f"{name}: {done.cached_tokens} cached; {held:.0f} MiB, not {whole:.0f}")


if __name__ == "__main__":
    main()
