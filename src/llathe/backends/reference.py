"""The NumPy back end: each operator as its definition, and the oracle for every kernel.

Weights are expanded to float32 and activations are never quantized. Sums are taken in float64,
so results hardly depend on the batch, but the same-bits promise is not made here.
"""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any, assert_never

import numpy as np

from llathe.backends.program import InterruptedStepError, Program, Settings
from llathe.formats.tensor import LARGEST_HALF, Floats, Tensor
from llathe.graph import (
    Activation,
    Add,
    Attention,
    Batch,
    Cache,
    Concatenate,
    Embed,
    Experts,
    Gate,
    GatedLinear,
    Graph,
    HeadLinear,
    Linear,
    Multiply,
    Node,
    Norm,
    Rotary,
    Router,
    ScaleByPosition,
    SelectRows,
    SoftCap,
)
from llathe.graph.batch import Integers
from llathe.graph.experts import GATE_LIMIT, GATE_SLOPE

PAGE_SIZE = 16


class ReferenceBackend:
    name = "reference"
    threads = 1
    page_size = PAGE_SIZE

    def compile(self, graph: Graph, settings: Settings) -> Program:
        return ReferenceProgram(graph, settings)


class ReferenceProgram(Program):
    page_size = PAGE_SIZE

    def __init__(self, graph: Graph, settings: Settings) -> None:
        super().__init__(graph, settings)
        self._graph = graph
        self._weights: Callable[[Tensor], Floats] = cache(Tensor.floats)
        self._pages: dict[tuple[Cache, int], dict[Attention, Floats]] = {}
        self._interrupted = threading.Event()

    def _run(self, batch: Batch) -> Floats:
        self._interrupted.clear()
        for kind in Cache:
            for source, target in batch.copies_in(kind).tolist():
                layers = self._pages.get((kind, source), {})
                self._pages[kind, target] = {node: kv.copy() for node, kv in layers.items()}
        values: dict[Node, Floats] = {}
        for node in self._graph.nodes:
            if self._interrupted.is_set():
                raise InterruptedStepError
            inputs = [values[x] for x in node.inputs.values()]
            with np.errstate(all="ignore"):  # The engine reports logits that are not finite.
                values[node] = self._evaluate(node, batch, *inputs).astype(np.float32)
        return values[self._graph.logits]

    def interrupt(self) -> None:
        self._interrupted.set()

    def close(self) -> None:
        self._pages = {}
        self._weights = Tensor.floats

    def _evaluate(self, node: Node, batch: Batch, *inputs: Floats) -> Floats:
        match node:
            case Embed():
                rows = batch.tokens if node.index == "token" else batch.positions
                return self._weights(node.table)[rows] * np.float32(node.scale)
            case Norm():
                return normalize(node, inputs[0])
            case Linear():
                y = self._multiply(inputs[0], node.weight)
                y = activate(node.activation, y if node.bias is None else y + node.bias)
                return y * np.float32(node.scale)
            case GatedLinear():
                gate = activate(node.activation, self._multiply(inputs[0], node.gate))
                return gate * self._multiply(inputs[0], node.up)
            case HeadLinear():
                heads = np.split(inputs[0], node.weight.shape[0], 1)
                return np.hstack([self._multiply(x, node.weight, n) for n, x in enumerate(heads)])
            case Experts():
                return self._mix(node, *inputs)
            case Attention():
                return self._attend(node, batch, *inputs)
            case Add():
                return inputs[0] + inputs[1]
            case Multiply():
                return inputs[0] * inputs[1]
            case SoftCap():
                return soft_cap(inputs[0], node.cap)
            case Concatenate():
                halves = [x.reshape(len(x), node.heads, x.shape[1] // node.heads) for x in inputs]
                return np.concatenate(halves, 2).reshape(-1, node.width)
            case ScaleByPosition():
                factors = node.factors.take(batch.positions // node.period, mode="clip")
                return inputs[0] * factors[:, None]
            case SelectRows():
                return inputs[0][batch.outputs]
        raise NotImplementedError(type(node).__name__)

    def _multiply(self, x: Floats, weight: Tensor, index: int = 0) -> Floats:
        """x times a matrix, or times the `index`th of a stack."""
        matrix: Floats = self._weights(weight).reshape(-1, *weight.shape[-2:])[index]
        return (x.astype(np.float64) @ matrix.T).astype(np.float32)

    def _mix(self, node: Experts, x: Floats, logits: Floats) -> Floats:
        def linear(x: Floats, weight: Tensor, bias: Floats | None, expert: int) -> Floats:
            y: Floats = self._multiply(x, weight, expert)
            if bias is not None:
                y += bias[expert]
            return y

        chosen, weights = route(node.router, logits)
        total: Floats = np.zeros((len(x), node.width), np.float32)
        for expert in np.unique(chosen):
            rows, ranks = np.nonzero(chosen == expert)
            gate = linear(x[rows], node.gate, node.gate_bias, expert)
            hidden = gated(node.activation, gate, linear(x[rows], node.up, node.up_bias, expert))
            y = linear(hidden, node.down, node.down_bias, expert)
            total[rows] += weights[rows, ranks, None] * y
        return total

    def _attend(self, node: Attention, batch: Batch, *inputs: Floats) -> Floats:
        # Latent attention's values are its keys, of which `attend` takes the last columns.
        sources = (inputs[0], inputs[1], inputs[-1])
        queries, keys, values = (x.reshape(len(x), -1, node.head_size) for x in sources)
        if node.rotary:
            queries, keys = (rotate(node.rotary, x, batch.positions) for x in (queries, keys))
        fresh = as_cached(
            np.stack([keys, keys if node.latent_size else values], 1), self.settings.kv
        )
        results = []
        for sequence in range(len(batch.starts) - 1):
            rows = slice(*batch.starts[sequence : sequence + 2])
            table = batch.pages_in(node.state.cache)[
                slice(*batch.page_starts[sequence : sequence + 2])
            ]
            pages = [self._page(number, node) for number in table.tolist()]
            positions = batch.positions[rows]
            for position, pair in zip(positions, fresh[rows], strict=True):
                pages[position // PAGE_SIZE][position % PAGE_SIZE] = pair
            cached = np.concatenate(pages)[: positions[-1] + 1]
            results.append(attend(node, queries[rows], cached[:, 0], cached[:, 1], positions))
        return np.concatenate(results).reshape(-1, node.width)

    def _page(self, number: int, node: Attention) -> Floats:
        """One layer's part of a page: [PAGE_SIZE, 2, kv_heads, head_size]."""
        empty = np.zeros((PAGE_SIZE, 2, node.kv_heads, node.head_size), np.float32)
        return self._pages.setdefault((node.state.cache, number), {}).setdefault(node, empty)


def normalize(node: Norm, x: Floats) -> Floats:
    runs = x.reshape(-1, len(node.weight)).astype(np.float64)
    if node.centered:
        runs -= runs.mean(-1, keepdims=True)
    y: Floats = runs / np.sqrt((runs**2).mean(-1, keepdims=True) + node.epsilon) * node.weight
    return (y if node.bias is None else y + node.bias).reshape(x.shape)


def activate(activation: Activation | None, x: Floats) -> Floats:
    y: Floats
    match activation:
        case None:
            y = x
        case "silu":
            y = x / (1 + np.exp(-x))
        case "gelu":
            y = x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2
        case _:
            assert_never(activation)
    return y


def gated(activation: Gate, gate: Floats, up: Floats) -> Floats:
    if activation != "clamped":
        return activate(activation, gate) * up
    gate, up = np.minimum(gate, GATE_LIMIT), np.clip(up, -GATE_LIMIT, GATE_LIMIT)
    y: Floats = (up + 1) * gate / (1 + np.exp(-GATE_SLOPE * gate))
    return y


def route(router: Router, logits: Floats) -> tuple[Integers, Floats]:
    """Each token's experts and their weights: both [tokens, router.used]."""
    scores: Any = logits.astype(np.float64)
    if router.scoring == "softmax":
        scores = np.exp(scores - scores.max(1, keepdims=True))
        scores /= scores.sum(1, keepdims=True)
    else:
        scores = 1 / (1 + np.exp(-scores))
    merits = scores + (0 if router.bias is None else router.bias)
    groups = merits.reshape(len(logits), router.groups, logits.shape[1] // router.groups).copy()
    group_merits = np.sort(groups)[..., -router.group_leaders :].sum(-1)
    losers = np.argsort(-group_merits, kind="stable")[:, router.groups_used :]
    np.put_along_axis(groups, losers[..., None], -np.inf, 1)
    chosen = np.argsort(-groups.reshape(logits.shape), kind="stable")[:, : router.used]
    weights = np.take_along_axis(scores, chosen, 1)
    if router.renormalize:
        weights /= weights.sum(1, keepdims=True) + 1e-20
    weights[np.isnan(merits).any(1)] = np.nan
    return chosen, weights * router.scale


def soft_cap(x: Floats, cap: float | None) -> Floats:
    return x if cap is None else cap * np.tanh(x / cap)


def rotate(rotary: Rotary, x: Floats, positions: Integers) -> Floats:
    """x: [tokens, heads, head_size]."""
    n = len(rotary.frequencies)
    first, second = slice(0, n, 1), slice(n, 2 * n, 1)
    if rotary.interleaved:
        first, second = slice(0, 2 * n, 2), slice(1, 2 * n, 2)
    cosine, sine = rotary.table(positions).swapaxes(0, 1)[:, :, None]
    y = x.copy()
    y[..., first] = x[..., first] * cosine - x[..., second] * sine
    y[..., second] = x[..., first] * sine + x[..., second] * cosine
    return y


def as_cached(x: Floats, kv: str) -> Floats:
    """x [..., head_size] after a trip through a cache of type `kv`."""
    if kv == "f16":
        return x.clip(-LARGEST_HALF, LARGEST_HALF).astype(np.float16).astype(np.float32)
    if kv == "bf16":
        bits = x.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).astype(np.uint32).view(np.float32)
    if kv == "q8_0":
        blocks = np.split(x, range(32, x.shape[-1], 32), -1)
        scales = [as_cached(abs(block).max(-1, keepdims=True) / 127, "f16") for block in blocks]
        pairs = zip(blocks, scales, strict=True)
        rounded = [np.rint(b / np.where(s > 0, s, 1)).clip(-127, 127) * s for b, s in pairs]
        return np.concatenate(rounded, -1)
    return x


def attend(
    node: Attention, queries: Floats, keys: Floats, values: Floats, positions: Integers
) -> Floats:
    """queries: [tokens, heads, head_size]; keys and values: [length, kv_heads, head_size]."""
    group = node.heads // node.kv_heads
    keys, values = (x.repeat(group, 1).swapaxes(0, 1) for x in (keys, values))
    products: Any = queries.swapaxes(0, 1).astype(np.float64) @ keys.swapaxes(1, 2)
    scores = soft_cap(node.scale * products, node.soft_cap)
    age = positions[:, None] - np.arange(keys.shape[1])
    visible = (age >= 0) & (age < (node.window or np.inf))
    scores = np.where(visible, scores, -np.inf)
    sinks = -np.inf if node.sinks is None else node.sinks[:, None, None]
    peaks = np.maximum(scores.max(-1, keepdims=True), sinks)
    weights = np.exp(scores - peaks)
    weights /= weights.sum(-1, keepdims=True) + np.exp(sinks - peaks)
    values = values[..., -node.latent_size :]
    # A weight of 0 does not hide a value that is not finite, and a mask must.
    broken = ~np.isfinite(values)
    result: Floats = weights @ np.where(broken, 0, values)
    if broken.any():
        result[visible @ broken] = np.nan
    return result.swapaxes(0, 1)
