"""Ways to look at a constraint through its masks alone."""

import numpy as np
from support.texts import byte_level

from llathe.text.constraint import Constraints
from llathe.text.grammars.limits import Limits

BYTES = byte_level({"<think>": 3, "<call>": 4})
CONSTRAINTS = Constraints(BYTES, Limits(seconds=600))  # No test should depend on the load.


def allowed(constraint, tokenizer=BYTES):
    """The logits have rows of padding, and those that survive are unchanged."""
    before = np.arange(1, tokenizer.size + 41, dtype=np.float32)
    constraint.mask(logits := before.copy())
    assert ((logits == before) | (logits == -np.inf)).all()
    return np.flatnonzero(logits > 0).tolist()


def matches(constraint, text, special=False):
    constraint = constraint.copy()
    for token in BYTES.encode(text, special=special):
        if token not in allowed(constraint):
            return False
        constraint.accept(token)
    return BYTES.end_tokens <= set(allowed(constraint))


def walk(constraint, random, longest=3000):
    """The text of a random walk through the masks, or None if it is not over in `longest` tokens.

    It favours the characters that give JSON its structure, and the end.
    """
    constraint, tokens = constraint.copy(), []
    for _ in range(longest):
        logits = _FAVOURS + random.gumbel(size=BYTES.size).astype(np.float32)
        constraint.mask(logits)
        if (token := int(logits.argmax())) in BYTES.end_tokens:
            return BYTES.decode(tokens)
        constraint.accept(token)
        tokens.append(token)
    return None


_FAVOURS = np.zeros(BYTES.size, np.float32)
_FAVOURS[[*b'"]},', *BYTES.end_tokens]] = 4
_FAVOURS[[*b"[{.-@:tfn0"]] = 2
