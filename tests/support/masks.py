"""Ways to look at a constraint through its masks alone."""

import numpy as np
from support.texts import byte_level

from llathe.text.constraint import Constraints

BYTES = byte_level({"<think>": 3, "<call>": 4})
CONSTRAINTS = Constraints(BYTES)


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
