"""Decoding speed with and without speculation, on edits, prose, code and chat.

    python benchmarks/speculation.py SmolLM2-135M-Instruct-Q8_0.gguf
    python benchmarks/speculation.py SmolLM2-360M-Instruct-Q8_0.gguf -md SmolLM2-135M-Q4_0.gguf
    python benchmarks/speculation.py 7b-Q4_0.gguf --scripted 0.7 -n 100 -r 2

Runs alternate, and each ratio is the median over neighbouring pairs. The tokens and their
log-probabilities must be equal. With --scripted, the drafts come from a proposer that knows the
answer and is right that often, which suits a model with random weights.
"""

import argparse
import sys
from functools import partial
from random import Random
from statistics import median

import llathe
from llathe.engine.scheduling.scheduler import MAX_SPECULATIVE_STEP
from llathe.engine.speculation.proposer import Proposer
from llathe.engine.speculation.speculator import Speculator

CODE = '''\
def summarize(orders, tax_rate, discount=0.0):
    """Return the totals of a list of orders, grouped by customer."""
    totals = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        amount = sum(line.price * line.quantity for line in order.lines)
        if amount > FREE_SHIPPING_LIMIT:
            shipping = 0
        else:
            shipping = order.weight * SHIPPING_RATE
        amount = amount * (1 - discount) * (1 + tax_rate) + shipping
        totals[order.customer] = totals.get(order.customer, 0) + round(amount, 2)
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    logger.info("summarized %d orders for %d customers", len(orders), len(ranked))
    return ranked
'''
EDIT = f"Rename the function to `total_by_customer`. Give the whole code.\n\n```python\n{CODE}```"
PROSE = [
    "Write a short story about a lighthouse keeper who finds a letter.",
    "Explain why the sky is blue, and why sunsets are red.",
    "Describe a walk through an old city in autumn.",
    "What should I think about before I adopt a dog?",
]
PROGRAMS = [
    "Write a Python class for an LRU cache with get and put methods.",
    "Write a C function that reverses a linked list, with a main function that tests it.",
    "Write a Python script that reads a CSV file and prints each column's mean.",
    "Implement binary search in JavaScript, with comments.",
]
QUESTIONS = [
    "I have eggs, rice and an onion. What can I cook tonight?",
    "Can you help me plan a weekend in Rome?",
    "What is the difference between a virus and a bacterium?",
    "How do I ask my manager for a day off?",
]
PROMPTS = {"edit": [EDIT], "prose": PROSE, "code": PROGRAMS, "chat": QUESTIONS}
SAMPLING = {"greedy": {"temperature": 0}, "sampled": {}}


class ScriptedProposer(Proposer):
    """Offers the tokens of `text`, each of which it spoils with a chance of 1 - `accuracy`."""

    def __init__(self, text, accuracy):
        super().__init__()
        self._text, self._accuracy, self._random = text, accuracy, Random(0)

    def propose(self, lengths):
        return {
            job: [
                token ^ (self._random.random() >= self._accuracy)
                for token in self._text[len(job.tokens) :][:length]
            ]
            for job, length in lengths.items()
        }


def chat_tasks(model, wanted):
    """By name, a function from a pair's number and more options to a Completion."""

    def answer(prompts, sampling, index, **options):
        messages = [{"role": "user", "content": prompts[index % len(prompts)]}]
        return model.chat(messages, seed=index, **sampling, **options)

    return {
        name: partial(answer, prompts, sampling)
        for kind, prompts in PROMPTS.items()
        for manner, sampling in SAMPLING.items()
        if wanted in (name := f"{kind}, {manner}")
    }


def scripted_task(model, accuracy, max_tokens):
    prompt = list(range(16))

    def answer(index, **options):
        return model.generate(prompt, seed=0, ignore_eos=True, **options)

    text = prompt + answer(0, max_tokens=max_tokens).tokens
    model.engine.speculator = Speculator([ScriptedProposer(text, accuracy)])
    return {f"right {accuracy:.0%} of the time": answer}


def run_pair(answer, index, max_tokens):
    options = {"max_tokens": max_tokens, "logprobs": True, "cache_prompt": False}
    first = index % 2 > 0
    done = {x: answer(index, speculate=x, **options) for x in (first, not first)}
    if (done[True].tokens, done[True].logprobs) != (done[False].tokens, done[False].logprobs):
        sys.exit(f"speculation changed this answer: {done[False].text!r}")
    return done[False], done[True]


def speed(completion):
    """Its seconds include those in which a draft model reads the prompt."""
    return (len(completion.tokens) - 1) / completion.timings.decode_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("-md", "--model-draft")
    parser.add_argument("--scripted", type=float, metavar="ACCURACY")
    parser.add_argument("--quant")
    parser.add_argument("-t", "--threads", type=int)
    parser.add_argument("-n", "--max-tokens", type=int, default=200)
    parser.add_argument("-r", "--pairs", type=int, default=4)
    parser.add_argument("-k", default="", help="only answers with this in their name")
    given = parser.parse_args()

    print("| answer | off, t/s | on, t/s | on / off | range | tokens | guessed | accepted | rate |")
    print("|---" * 9 + "|")
    with llathe.load(given.model, given.quant, given.threads, draft=given.model_draft) as model:
        for rows in range(1, MAX_SPECULATIVE_STEP + 1):  # Compiles each size's kernels.
            model.logits([0] * rows)
        tasks = chat_tasks(model, given.k)
        if given.scripted is not None:
            tasks = scripted_task(model, given.scripted, given.max_tokens)
        for name, answer in tasks.items():
            pairs = [run_pair(answer, index, given.max_tokens) for index in range(given.pairs)]
            ratios = [speed(on) / speed(off) for off, on in pairs]
            offs, ons = zip(*pairs, strict=True)
            guessed = sum(done.guessed_tokens for done in ons)
            accepted = sum(done.accepted_tokens for done in ons)
            cells = [
                name,
                *(f"{median(map(speed, runs)):.1f}" for runs in (offs, ons)),
                f"{median(ratios):.2f}",
                f"{min(ratios):.2f} to {max(ratios):.2f}",
                sum(len(done.tokens) for done in ons),
                guessed,
                accepted,
                f"{accepted / max(1, guessed):.0%}",
            ]
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
