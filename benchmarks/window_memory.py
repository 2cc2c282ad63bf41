"""The KV cache's memory for one long conversation with sliding windows, and its next turn.

The model has the layers, KV heads and window of Gemma 3 1B, and is otherwise tiny.
"""

import hashlib
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil

import llathe

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.tiny import write_tiny_gemma3

LENGTH = 32768
GREEDY = {"max_tokens": 16, "temperature": 0, "logprobs": True, "ignore_eos": True}


def main():
    tokens = np.random.default_rng(0).integers(0, 256, LENGTH).tolist()
    with tempfile.TemporaryDirectory() as folder:
        shape = {"layers": 26, "heads": 1, "head_size": 256, "window": 512, "context": 2 * LENGTH}
        model = llathe.load(write_tiny_gemma3(Path(folder, "tiny.gguf"), **shape))
    with model:
        model.generate([256], **GREEDY)
        before = psutil.Process().memory_info().rss
        prompts = {"first turn": tokens, "next turn": [*tokens, 1, 2], "edit": tokens[:-200]}
        for name, prompt in prompts.items():
            done = model.generate(prompt, **GREEDY)
            grown = (psutil.Process().memory_info().rss - before) / 2**20
            digest = hashlib.sha256(repr(done.logprobs).encode()).hexdigest()[:8]
            print(f"{name}: {done.cached_tokens} cached, {grown:.0f} MiB, answer {digest}")


if __name__ == "__main__":
    main()
