"""Looks for cliffs: prompt sizes, sequence counts, depths and crowding at which speed falls.

A shared machine's speed changes from second to second by more than any cliff. So each round visits
the cases in a new order, with the same short job between them, and a case is timed against the
two runs of that job beside it. Each figure is a median.
"""

import argparse
import random
import subprocess
import sys
from contextlib import ExitStack
from statistics import fmean, median

from llathe.backends.cpu.roofline import measure_limits
from llathe.measure.rig import Rig, Setup

SIZES = [*range(1, 17), *range(30, 36), *range(63, 67), *range(127, 131), *range(255, 259)]
SIZES += range(511, 515)


def open_rig(model, threads=None):
    setup = Setup(model, threads)
    return Rig(setup, setup.open_backend(), context=1024, pages=256, sequences=256)


def speeds(cases, rounds, yardstick=lambda: 1):
    """`cases` maps a name to (tokens, a function that returns nanoseconds). One round warms up."""
    samples, yardsticks = {name: [] for name in cases}, [yardstick()]
    visits = [name for name, (tokens, _) in cases.items() for _ in range(4 if tokens <= 66 else 1)]
    for _ in range(rounds + 1):
        for name in random.sample(visits, len(visits)):
            tokens, run = cases[name]
            speed = 1e9 * tokens / run()
            yardsticks.append(yardstick())
            samples[name].append(speed * fmean(yardsticks[-2:]))
    usual = median(yardsticks)
    return {name: median(values[1:]) / usual for name, values in samples.items()}


def report(title, results):
    print(f"| {title} | t/s | over the best smaller one |\n|---|---|---|")
    best = 0
    for name, speed in results.items():
        print(f"| {name} | {speed:.1f} | {speed / (best or speed):.2f} |")
        best = max(best, speed)


def prompts(model, rounds):
    with open_rig(model) as rig:
        cases = {n: (n, lambda n=n: rig.time(rig.prompts([range(8)], 0, n))) for n in SIZES}
        report("prompt tokens", speeds(cases, rounds, yardstick=cases[32][1]))


def sequences(model, rounds):
    with open_rig(model) as rig:
        tables = [[page] for page in range(256)]
        counts = [2**power for power in range(9)]

        def second_step(count):
            """The first step of a new size also pays for the page faults of its logits."""
            rig.time(rig.decodes(tables[:count], 32, 1))
            return rig.time(rig.decodes(tables[:count], 33, 1))

        cases = {n: (n, lambda n=n: second_step(n)) for n in counts}
        report("sequences", speeds(cases, rounds, yardstick=cases[32][1]))


def depth(model, rounds):
    """Decoding's share of the bandwidth limit, which is measured again beside each round."""
    setup, tokens = Setup(model, None), 16384
    backend, table = setup.open_backend(), [range(tokens // 128 + 1)]
    with Rig(setup, backend, context=tokens + 128, pages=len(table[0])) as rig:
        rig.time(rig.prompts(table, 0, tokens))
        steps = [list(rig.decodes(table, tokens, 1)) for _ in range(16)]
        size = sum(timing.bytes for timing in rig.profile(steps[0])[0])
        print("| GB/s | limit | share |\n|---|---|---|")
        for _ in range(rounds):
            rate = 1e9 * size / min(rig.time(step) for step in steps)
            limit = measure_limits(backend.tier, backend.threads).bytes
            print(f"| {rate / 1e9:.1f} | {limit / 1e9:.1f} | {rate / limit:.0%} |")


def crowding(model, rounds):
    def timed(rig, batches, busy):
        with ExitStack() as stack:
            if busy:
                program = "print(flush=True)\nwhile True: pass"
                rival = subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE)
                stack.enter_context(rival)
                stack.callback(rival.kill)
                rival.stdout.readline()
            return rig.time(batches)

    with open_rig(model) as usual, open_rig(model, 4 * usual.fields["n_threads"]) as crowded:
        setups = {"usual": (usual, False), "4 threads a core": (crowded, False)}
        setups["one busy process"] = (usual, True)
        print("| case | test | t/s | over usual |\n|---|---|---|---|")
        for test, tokens, make in (("pp128", 128, Rig.prompts), ("tg32", 32, Rig.decodes)):
            cases = {
                name: (
                    tokens,
                    lambda r=rig, b=busy, m=make, n=tokens: timed(r, m(r, [[0]], 0, n), b),
                )
                for name, (rig, busy) in setups.items()
            }
            results = speeds(cases, rounds)
            for name, speed in results.items():
                print(f"| {name} | {test} | {speed:.1f} | {speed / results['usual']:.2f} |")


def main():
    tests = {test.__name__: test for test in (prompts, sequences, depth, crowding)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test", choices=tests)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    tests[args.test](args.model, args.rounds)


if __name__ == "__main__":
    main()
