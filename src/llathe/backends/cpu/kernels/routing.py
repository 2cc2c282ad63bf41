"""The kernels around a mixture's matmuls: choose experts, sort tokens by expert, and sum results.

A slot is one token's visit to one expert. Slots are numbered expert by expert, so that an expert's
tokens are neighbouring rows of one matmul.
"""

import math

from llathe.backends.cpu.kernels.grouped_matmul import Group
from llathe.backends.cpu.kernels.layouts import panel_rows
from llathe.backends.cpu.kernels.rows import WIDE, row_parts, stride_of
from llathe.frozen import Frozen
from llathe.graph import Router
from llathe.jit import (
    LOG2_E,
    Index,
    Pointer,
    Value,
    Variable,
    Work,
    constant,
    exp2,
    f32,
    i32,
    i64,
    kernel,
    loop,
    maximum,
    minimum,
    multiply_add,
    select,
    sigmoid,
    spans,
    u8,
    when,
)

LANES = 16
OUT, FIRST = -(2**31), 2**31 - 1
"""The ranks of an expert that cannot be chosen, and of NaN. Every number's lies between them."""


class Routing(Frozen):
    """A `Router` for so many `experts`, without its arrays, so that layers share a kernel."""

    experts: int
    used: int
    softmax: bool
    renormalize: bool
    groups: int
    groups_used: int
    group_leaders: int

    @classmethod
    def of(cls, router: Router, experts: int) -> "Routing":
        weighing = (router.scoring == "softmax", router.renormalize)
        grouping = (router.groups, router.groups_used, router.group_leaders)
        return cls(experts, router.used, *weighing, *grouping)


class _Ranking:
    """Up to `count` floats, to be taken out best first.

    They are kept as integers of the same order, so an index is in range whatever the floats were.
    """

    def __init__(self, work: Work, count: int) -> None:
        self._count, self._padded = count, math.ceil(count / LANES) * LANES
        self.ranks = work.scratch(i32, self._padded)

    def fill(self, values: Pointer) -> None:
        for first in loop(0, self._padded, LANES):
            self.ranks[first].store(constant(i32[LANES], OUT))
        for start, lanes in spans(self._count, LANES):
            x = values[start].load(lanes)
            bits = x.view(i32)
            self.ranks[start].store(select(x == x, bits ^ (bits >> 31 & FIRST), FIRST))

    def take(self) -> Value:
        """The index of the best, which is the lowest among equals."""
        peaks, firsts = (Variable(constant(i32[LANES], each)) for each in (OUT, FIRST))
        for first in loop(0, self._padded, LANES):
            peaks.value = maximum(peaks.value, self.ranks[first].load(LANES))
        peak = peaks.value.max()
        for first in loop(0, self._padded, LANES):
            indices = constant(i32, range(LANES)) + first.to(i32)
            best = self.ranks[first].load(LANES) == peak
            firsts.value = minimum(firsts.value, select(best, indices, FIRST))
        index = firsts.value.min().to(i64)
        self.ranks[index].store(OUT)
        return index


@kernel
def sum_parts(
    work: Work, x: Pointer, bias: Pointer, out: Pointer, *, panels: int, parts: int, stride: int
) -> None:
    """A router's logits, from a token's partial sums [panels, parts, panel rows], in order."""
    height = panel_rows()
    for token in work.items():
        sums = x.view(f32, stride_of(panels * parts * height))[token].view(f32, parts, height)
        for panel in loop(panels):
            total = bias.view(f32, height)[panel].load(height)
            for part in range(parts):
                total += sums[panel, part].load(height)
            out.view(f32, stride)[token, panel * height].store(total)


@kernel
def route(
    work: Work,
    logits: Pointer,
    bias: Pointer,
    scales: Pointer,
    chosen: Pointer,
    weights: Pointer,
    *,
    rule: Routing,
) -> None:
    """An item is a token. It gets its experts, i64 [rule.used], and their f32 weights."""
    scores, merits = (work.scratch(f32, rule.experts) for _ in range(2))
    ranking = _Ranking(work, rule.experts)
    for token in work.items():
        _score(logits.view(f32, stride_of(rule.experts))[token], scores, rule)
        for first, lanes in spans(rule.experts, LANES):
            merits[first].store(scores[first].load(lanes) + bias.view(f32)[first].load(lanes))
        ranking.fill(merits)
        if rule.groups_used < rule.groups:
            _keep_best_groups(work, merits, ranking, rule)
        own, total = weights.view(f32, rule.used)[token], Variable(constant(f32, 1e-20))
        for choice in loop(rule.used):
            expert = ranking.take()
            merit = merits[expert].load()
            own[choice].store(weight := select(merit == merit, scores[expert].load(), merit))
            chosen.view(i64, rule.used)[token, choice].store(expert)
            total.value += weight
        for choice in loop(rule.used):
            weight = own[choice].load()
            scale = scales.view(f32)[chosen.view(i64, rule.used)[token, choice].load()].load()
            own[choice].store((weight / total.value if rule.renormalize else weight) * scale)


def _score(logits: Pointer, scores: Pointer, rule: Routing) -> None:
    if not rule.softmax:
        for first, lanes in spans(rule.experts, LANES):
            scores[first].store(sigmoid(logits[first].load(lanes)))
        return
    peaks, sums = Variable(logits.load().broadcast(LANES)), Variable(constant(f32[LANES], 0))
    for first, lanes in spans(rule.experts, LANES):
        repeated = logits[first].load(lanes).shuffle(lane % lanes for lane in range(LANES))
        peaks.value = maximum(peaks.value, repeated)
    peak = peaks.value.max()
    for first, lanes in spans(rule.experts, LANES):
        scores[first].store(power := exp2((logits[first].load(lanes) - peak) * LOG2_E))
        sums.value += power.padded(LANES)
    total = sums.value.sum()
    for first, lanes in spans(rule.experts, LANES):
        scores[first].store(scores[first].load(lanes) / total)


def _keep_best_groups(work: Work, merits: Pointer, experts: _Ranking, rule: Routing) -> None:
    size, sums = rule.experts // rule.groups, work.scratch(f32, rule.groups)
    members, groups = _Ranking(work, size), _Ranking(work, rule.groups)
    for group in loop(rule.groups):
        members.fill(own := merits[group * size])
        total = Variable(constant(f32, 0))
        for _ in loop(rule.group_leaders):
            total.value += own[members.take()].load()
        sums[group].store(total.value)
    groups.fill(sums)
    for _ in loop(rule.groups_used):
        groups.take()
    for group in loop(rule.groups):
        with when(groups.ranks[group].load() != OUT):
            for first, lanes in spans(size, LANES):
                experts.ranks[group * size + first].store(constant(i32[lanes], OUT))


@kernel
def sort_by_expert(
    work: Work, rows: Value, chosen: Pointer, slots: Pointer, groups: Pointer, *, experts: int
) -> None:
    """A counting sort of the `rows` choices, as one item. Each gets its slot.

    `groups` gets the number of experts that were chosen, and then a `Group` for each of them.
    """
    chosen, counts = chosen.view(i64), work.scratch(i64, experts)
    for expert in loop(experts):
        counts[expert].store(0)
    for choice in loop(rows):
        count = counts[chosen[choice].load()]
        count.store(count.load() + 1)
    next_slot, next_group = Variable(0), Variable(0)
    for expert in loop(experts):
        size = counts[expert].load()
        with when(size > 0):
            Group(expert, next_slot.value, size).store(groups, next_group.value)
            next_group.value += 1
        counts[expert].store(next_slot.value)
        next_slot.value += size
    groups.view(i64).store(next_group.value)
    for choice in loop(rows):
        free = counts[chosen[choice].load()]
        slots.view(i64)[choice].store(slot := free.load())
        free.store(slot + 1)


@kernel
def scatter(
    work: Work,
    rows: Value,
    x: Pointer,
    slots: Pointer,
    slices: Value,
    out: Pointer,
    *,
    used: int,
    slice_bytes: int,
) -> None:
    """Copy each token's prepared activations [slices, rows, slice_bytes] to all of its slots."""
    x, out = x.view(u8, rows, slice_bytes), out.view(u8, rows * used, slice_bytes)
    for token in work.items():
        for choice in loop(used):
            slot = slots.view(i64, used)[token, choice].load()
            for piece in loop(slices):
                for offset, count in spans(slice_bytes, 4 * WIDE):
                    out[piece, slot, offset].store(x[piece, token, offset].load(count))


@kernel
def sum_experts(
    work: Work,
    parts: Value,
    x: Pointer,
    slots: Pointer,
    weights: Pointer,
    residual: Pointer,
    out: Pointer,
    *,
    used: int,
    width: int,
) -> None:
    """A token's weighted slots, added in the order of its choices, plus `residual` if not null."""
    x, residual, out = (array.view(f32, stride_of(width)) for array in (x, residual, out))

    def add_up(token: Value, column: Index, lanes: int) -> None:
        total = Variable(constant(f32[lanes], 0))
        for choice in loop(used):
            term = x[slots.view(i64, used)[token, choice].load(), column].load(lanes)
            weight = weights.view(f32, used)[token, choice].load()
            total.value = multiply_add(term, weight, total.value)
        with when(residual.address != 0):
            total.value += residual[token, column].load(lanes)
        out[token, column].store(total.value)

    units, rest = divmod(width, 2 * WIDE)
    for token, first, stop in row_parts(work, parts, units):
        for unit in loop(first, stop):
            add_up(token, unit * 2 * WIDE, 2 * WIDE)
        if rest:
            with when(stop == units):
                add_up(token, width - rest, rest)
