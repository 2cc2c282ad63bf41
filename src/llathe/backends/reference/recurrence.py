"""The recurrent operators in NumPy, one token at a time."""

from typing import NamedTuple

import numpy as np

from llathe.backends.reference.operators import activate
from llathe.formats.tensor import Floats
from llathe.graph import Convolution, GatedDeltaNet, Mamba2, Scan
from llathe.graph.recurrence import UNIT_NORM_EPSILON


class LayerState(NamedTuple):
    """The last inputs [taps - 1, channels] and, for a scan, S [heads, key_size, value_size]."""

    history: Floats
    matrices: Floats


def initial_state(node: Convolution | Scan) -> LayerState:
    shape = (node.heads, node.key_size, node.value_size) if isinstance(node, Scan) else (0,)
    history = np.zeros((node.filter.taps - 1, node.x.width), np.float32)
    return LayerState(history, np.zeros(shape, np.float32))


def advance(
    node: Convolution | Scan, state: LayerState, x: Floats, *others: Floats
) -> tuple[LayerState, Floats]:
    """The state after a token, and its result, from its row of each of the node's inputs."""
    window = np.vstack([state.history, x])
    y = (window.astype(np.float64) * node.filter.weight.T).sum(0)
    y += 0 if node.filter.bias is None else node.filter.bias
    matrices = state.matrices
    if isinstance(node, Scan):
        matrices, y = _scan(node, matrices, activate("silu", y), *others)
    return LayerState(window[1:], matrices), y


def _scan(
    node: Scan, matrices: Floats, x: Floats, gate: Floats, steps: Floats, *strengths: Floats
) -> tuple[Floats, Floats]:
    starts = np.array([node.channels(head) for head in range(node.heads)]).T
    sizes = (node.key_size, node.key_size, node.value_size)
    query, key, value = (x[a[:, None] + np.arange(n)] for a, n in zip(starts, sizes, strict=True))
    dt = np.logaddexp(0, steps.astype(np.float64) + node.step_bias)[:, None]
    decayed = matrices * np.exp(node.decay_rate[:, None] * dt)[:, None]
    update = dt * value
    if isinstance(node, GatedDeltaNet):
        query, key = _unit(query) / node.key_size**0.5, _unit(key)
        error = value - np.einsum("hk,hkv->hv", key, decayed)
        update = activate("sigmoid", strengths[0])[:, None] * error
    matrices = decayed + key[:, :, None] * update[:, None]
    y = np.einsum("hk,hkv->hv", query, matrices)
    if isinstance(node, GatedDeltaNet):
        y *= node.norm_weight / np.sqrt((y**2).mean(1, keepdims=True) + node.epsilon)
    elif isinstance(node, Mamba2):
        y += node.skip[:, None] * value
    return matrices, y.ravel() * activate("silu", gate)


def _unit(x: Floats) -> Floats:
    y: Floats = x / np.sqrt((x**2).sum(1, keepdims=True) + UNIT_NORM_EPSILON)
    return y
