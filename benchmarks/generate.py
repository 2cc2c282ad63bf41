"""`generate_many` by the wall clock, sampling and all, beside the benchmarks' bare steps.

    python benchmarks/generate.py SmolLM2-135M-Instruct-Q8_0.gguf

The bare steps are those of `llathe bench` and `llathe batched-bench`. Runs alternate.
"""

import argparse
import random
import time
from statistics import median

import llathe
from llathe.measure.rig import Rig, Setup

PAGES = 8
"""Of each sequence."""
TESTS = {
    # Sequences, tokens in a prompt and in an answer, and sampling options.
    "pp512": (1, 512, 1, {}),
    "tg64": (1, 1, 64, {}),
    "32 x tg64, defaults": (32, 1, 64, {}),
    "32 x tg64, top-p alone": (32, 1, 64, {"top_k": 0, "min_p": 0, "top_p": 0.9}),
}


def speeds(model, rig, sequences, prompt, answer, options):
    """Tokens a second through `generate_many`, and in bare steps."""
    # New prompts each time and no drafts, so that every token is computed.
    prompts = [random.choices(range(model.vocabulary), k=prompt) for _ in range(sequences)]
    start = time.perf_counter()
    model.generate_many(prompts, max_tokens=answer, ignore_eos=True, speculate=False, **options)
    seconds, length = time.perf_counter() - start, max(prompt, answer)
    tables = [range(PAGES * n, PAGES * (n + 1)) for n in range(sequences)]
    bare = rig.time((rig.prompts if prompt > answer else rig.decodes)(tables, 0, length)) / 1e9
    return sequences * length / seconds, sequences * length / bare


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("-k", default="", help="only tests with this in their name")
    given = parser.parse_args()
    setup, most = Setup(given.model), max(test[0] for test in TESTS.values())
    with (
        llathe.load(given.model) as model,
        Rig(setup, setup.open_backend(), 1024, PAGES * most, most) as rig,
    ):
        print("| test | generate t/s | bench t/s | ratio (range) |\n|---|---|---|---|")
        for name, test in TESTS.items():
            if given.k in name:
                _, *pairs = (speeds(model, rig, *test) for _ in range(given.rounds + 1))
                wholes, bares = zip(*pairs, strict=True)
                ratios = [whole / bare for whole, bare in pairs]
                print(
                    f"| {name} | {median(wholes):.1f} | {median(bares):.1f} "
                    f"| {median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f}) |"
                )


if __name__ == "__main__":
    main()
