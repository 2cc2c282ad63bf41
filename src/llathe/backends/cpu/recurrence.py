"""Lowers the operators that keep a recurrent state."""

import math

import numpy as np

from llathe.backends.cpu.calls import Argument, Call, StateLayer
from llathe.backends.cpu.kernels import recurrence
from llathe.backends.cpu.kernels.rows import Normalization, stride_of
from llathe.backends.cpu.launchers import ByHead
from llathe.backends.cpu.memory import round_up
from llathe.formats.tensor import Floats
from llathe.graph import Convolution, Filter, GatedDeltaNet, Mamba2, Scan
from llathe.jit import CACHE_LINE, Tier
from llathe.plan import Stage

CONVOLUTION_CHANNELS = 256
"""The most in an item."""


def state_bytes(node: Convolution | Scan) -> int:
    """The layer's part of a slot."""
    padded = 4 * (node.filter.taps - 1) * stride_of(node.width)
    return round_up(node.state.bytes if isinstance(node, Scan) else padded, CACHE_LINE)


def lower_convolution(tier: Tier, stage: Stage, node: Convolution, layer: StateLayer) -> Call:
    stride, taps = stride_of(node.width), node.filter.taps
    size = math.gcd(stride, CONVOLUTION_CHANNELS)
    variant = recurrence.convolve.specialize(tier, width=node.width, size=size, taps=taps)
    channels = np.minimum(np.arange(stride), node.width - 1).reshape(-1, size)
    return _call(stage, ByHead(variant, stride // size), layer, _weights(node.filter, channels))


def lower_scan(tier: Tier, stage: Stage, node: Scan, layer: StateLayer) -> Call:
    norm, arguments = None, dict[str, Argument]()
    if isinstance(node, GatedDeltaNet):
        norm = Normalization(node.value_size, node.epsilon, centered=False, biased=False)
        arguments["norm_weight"] = node.norm_weight.astype(np.float32)
    sizes = node.x.width, node.heads, node.key_size, node.value_size, node.filter.taps
    shape = recurrence.ScanShape(*sizes, norm)
    arguments["columns"] = starts = np.array([*map(node.channels, range(node.heads))], np.int64)
    channels = np.hstack([starts[:, [n]] + np.arange(size) for n, size in enumerate(shape.sizes)])
    skip = node.skip if isinstance(node, Mamba2) else np.zeros(node.heads)
    arguments["numbers"] = np.stack([node.decay_rate, node.step_bias, skip], 1, dtype=np.float32)
    launcher = ByHead(recurrence.scan.specialize(tier, shape=shape), node.heads)
    return _call(stage, launcher, layer, _weights(node.filter, channels), **arguments)


def _weights(filter: Filter, channels: np.ndarray) -> Floats:
    """[heads, 1 + taps, size]: the bias and the taps of each head's `channels` [heads, size]."""
    bias = np.zeros(len(filter.weight)) if filter.bias is None else filter.bias
    table = np.column_stack([bias, filter.weight])
    return np.ascontiguousarray(table[channels].swapaxes(1, 2), np.float32)


def _call(
    stage: Stage, launcher: ByHead, layer: StateLayer, weights: Floats, **arguments: Argument
) -> Call:
    arguments |= {"states": layer, "slot_bytes": layer.slot_bytes, "weights": weights}
    return Call(
        stage.name, launcher, {**arguments, **stage.inputs, "out": stage.out}, stage.node.cost
    )
