"""Draws the tokens of many sequences on the model's own threads, as a step's last phase."""

import math
import struct
from collections.abc import Hashable, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from llathe.engine.sampling import kernels
from llathe.engine.sampling.kernels import GROUP, LARGEST_LOGIT
from llathe.graph import Epilogue
from llathe.jit import (
    Pointer,
    Value,
    Variant,
    Work,
    address_of,
    f32,
    f64,
    i64,
    kernel,
    loop,
    plain_tier,
    select,
    stack_array,
    when,
)

FEWEST_ROWS = 2
"""One row gains nothing, and a first answer should not wait for one more kernel to compile."""
ITEMS_PER_THREAD = 4
NO_TOKEN = -1
_SETTINGS, _DRAW = struct.Struct("3d3q"), struct.Struct("Qq")
_FIELDS = (_SETTINGS.size + _DRAW.size) // 8


class PlainSettings:
    """Temperature, top-k, top-p and min-p, and tokens that are never drawn. `k` is 1 if greedy."""

    def __init__(
        self, temperature: float, k: int, top_p: float, min_p: float, forbidden: frozenset[int]
    ) -> None:
        self.k, self.scale = min(max(k, 0), 2**31), kernels.scale_of(temperature)
        self.top_p, self.gap = top_p, kernels.gap_of(min_p)
        self.forbidden = tokens = np.fromiter(forbidden, np.int64)
        cuts = self.scale, top_p, self.gap, self.k
        self.packed = _SETTINGS.pack(*cuts, address_of(tokens), len(tokens))


class Draw(NamedTuple):
    """One row of a step's logits, and the key of its noise."""

    settings: PlainSettings
    key: int
    row: int


class StepSampler:
    """For a program of so many `threads`, whose rows start with `size` logits of real tokens."""

    def __init__(self, size: int, threads: int) -> None:
        self._size, self._most_items = size, ITEMS_PER_THREAD * threads
        self._memory = np.empty((0, 3, size + GROUP), np.float32)
        self._draws: Mapping[Hashable, Draw] = {}
        self._records, self._tokens = np.empty(0, np.uint8), np.empty(0, np.int64)

    def epilogue(self, draws: Mapping[Hashable, Draw]) -> Epilogue | None:
        """What makes these draws. It is valid until the next call."""
        self._draws = draws = draws if len(draws) >= FEWEST_ROWS else {}
        if not draws:
            return None
        if len(self._memory) < (items := min(len(draws), self._most_items)):
            self._memory = np.empty((items, *self._memory.shape[1:]), np.float32)
        records = (x.packed + _DRAW.pack(key, row) for x, key, row in draws.values())
        self._records = np.frombuffer(b"".join(records), np.uint8)
        self._tokens = np.full(len(draws), NO_TOKEN, np.int64)
        arrays = address_of(self._records), address_of(self._memory), address_of(self._tokens)
        return Epilogue(variant().address, items, (self._size, len(draws), items, *arrays))

    def take_tokens(self) -> dict[Hashable, int]:
        """After the step. A row that is not finite, or allows no token, is left to its Sampler."""
        draws, self._draws = self._draws, {}
        pairs = zip(draws, self._tokens.tolist(), strict=False)
        return {owner: token for owner, token in pairs if token != NO_TOKEN}


@cache
def variant() -> Variant:
    return draw_rows.specialize(plain_tier())


@kernel
def draw_rows(
    work: Work,
    rows: Pointer,
    stride: Value,
    size: Value,
    count: Value,
    period: Value,
    records: Pointer,
    memory: Pointer,
    drawn: Pointer,
) -> None:
    """Draw a token for each of `count` records, with the passes that Candidates makes.

    An item takes every `period`th, in its part of `memory` [period, 3, size + GROUP]. It leaves the
    lowest float in place of each forbidden token's logit.
    """
    out = stack_array(i64, 4)
    for item in work.items():
        peaks, logits, tokens = (memory.view(f32, 3, size + GROUP)[item, n] for n in range(3))
        for index in loop(item, count, period):
            scale, top_p, gap, k, forbidden, forbidden_count, key, number = (
                records.view(i64, _FIELDS)[index, field].load() for field in range(_FIELDS)
            )
            row, listed = rows.view(f32, stride)[number], (k > 0) & (k < size)
            for each in loop(forbidden_count):
                token = Pointer.at(forbidden).view(i64)[each].load()
                with when((token >= 0) & (token < size)):
                    logit = row[token].load()
                    row[token].store(select(abs(logit) < math.inf, -LARGEST_LOGIT, logit))
            ranking = select(listed, k, 1), peaks, logits, tokens, out
            kernels.shortlist.function(work, row, size, *ranking)
            kept, finite, top, best = (out[n].load() for n in range(4))
            # Far enough above the lowest float, no temperature gives a forbidden token a chance.
            usable = (finite > 0) & (best.view(f64) > -LARGEST_LOGIT / 2)
            with when(usable & (~listed | (k + forbidden_count <= size))):
                out.store(top)
                cut = top, best, scale, top_p, gap, key, out
                with when(listed & (k > 1)):
                    kernels.draw.function(work, logits, peaks, tokens, kept, *cut, listed=True)
                with when(~listed):
                    kernels.draw.function(work, row, peaks, tokens, size, *cut, listed=False)
                drawn.view(i64)[index].store(out.load())
