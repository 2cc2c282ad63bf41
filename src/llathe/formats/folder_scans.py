"""Brings a folder's Gated DeltaNet and Mamba-2 layers to GGUF's keys, shapes and order."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from llathe.errors import ModelError
from llathe.formats.fields import Fields
from llathe.formats.model_type import Changes, Keys, Tensors
from llathe.formats.stacks import gather_rows, grouped_rows
from llathe.formats.tensor import F32, Bytes, Floats, Tensor

Indices = NDArray[np.integer]
NO_LIMIT = ([0, math.inf], [0, {"__float__": "Infinity"}])
"""transformers 5 spells out the infinity, which JSON lacks."""


def scan_keys(*, heads: int, head_size: int, groups: int, key_size: int, taps: int) -> Keys:
    return {
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * head_size,
        "ssm.group_count": groups,
        "ssm.state_size": key_size,
        "ssm.conv_kernel": taps,
    }


def scan_names(module: str) -> dict[str, str]:
    """The GGUF names of what both kinds of layer have, for `ModelType.tensor_names`."""
    names = {"A_log": "a", "dt": "dt", "conv1d": "conv1d", "norm": "norm", "out_proj": "out"}
    names |= {"D": "d", "in_proj": "in"}
    return {f"{module}.{stored}": f"ssm_{name}" for stored, name in names.items()}


def refuse_step_limits(config: Fields) -> None:
    """Mamba-2 can clamp its time steps. Neither GGUF nor the scan has a place for that."""
    for key in ("time_step_limit", "mamba_dt_limit"):
        if key in config and config.get(key) not in NO_LIMIT:
            config.refuse(key, "[0, Infinity]")


def convert_mamba2(tensors: Tensors, keys: Keys) -> Changes:
    heads, values, groups = _sizes(keys)
    changes = _filters_and_rates(tensors, keys, (heads, 1))
    for name, tensor in _each(tensors, "ssm_d.weight", heads):
        changes |= {name: None, name.removesuffix(".weight"): _computed(tensor, (heads, 1))}
    for name, tensor in _each(tensors, "ssm_norm.weight", values):
        changes[name] = _computed(tensor, (groups, values // groups))
    return changes


def convert_delta_net(tensors: Tensors, keys: Keys) -> Changes:
    """Also splits Qwen3-Next's one projection, whose rows go by group."""
    heads, values, groups = _sizes(keys)
    changes = _filters_and_rates(tensors, keys, (heads,))
    key, value = keys["ssm.state_size"], values // groups
    for name, tensor in _each(tensors, "ssm_in.weight", _channels(keys) + values, None):
        *channels, gate = grouped_rows(tensor.rows, key, key, value, value)
        changes[name] = None
        for part, rows in (("attn_qkv", np.concatenate(channels)), ("attn_gate", gate)):
            changes[name.replace("ssm_in", part)] = gather_rows(name, tensor, rows)
    return changes


def tile_value_heads(tensors: Tensors, keys: Keys) -> Tensors:
    """Reorders DeltaNet's value heads, from neighbours sharing a group to groups taking turns."""
    heads, values, groups = _sizes(keys)

    def order(length: int, tiled: int) -> Indices:
        """The new order of `length` places, of which the last `tiled` are the heads'."""
        places = np.arange(length)
        last = places[-tiled:].reshape(groups, heads // groups, -1).swapaxes(0, 1)
        return np.concatenate([places[:-tiled], last.ravel()])

    changes = {}
    matrices = dict.fromkeys(("attn_qkv", "ssm_conv1d"), (_channels(keys), values))
    matrices |= dict.fromkeys(("ssm_beta", "ssm_alpha"), (heads, heads))
    for part, (rows, tiled) in (matrices | {"attn_gate": (values, values)}).items():
        for name, tensor in _each(tensors, f"{part}.weight", rows, None):
            changes[name] = gather_rows(name, tensor, order(rows, tiled))
    for part, shape in (("a", (heads,)), ("dt.bias", (heads,)), ("out.weight", (None, values))):
        for name, tensor in _each(tensors, f"ssm_{part}", *shape):
            changes[name] = _gather_columns(tensor, order(tensor.columns, tensor.columns))
    return changes


def _sizes(keys: Keys) -> tuple[int, int, int]:
    heads, groups = keys["ssm.time_step_rank"], keys["ssm.group_count"]
    if heads % groups:
        raise ModelError(f"the config's {heads} recurrent heads do not form {groups} equal groups")
    return heads, keys["ssm.inner_size"], groups


def _channels(keys: Keys) -> int:
    return int(2 * keys["ssm.group_count"] * keys["ssm.state_size"] + keys["ssm.inner_size"])


def _filters_and_rates(tensors: Tensors, keys: Keys, rates_shape: tuple[int, ...]) -> Changes:
    """A folder has the logarithm of each decay rate's size, and GGUF the rate."""
    changes: Changes = {}
    channels, taps = _channels(keys), keys["ssm.conv_kernel"]
    for name, tensor in _each(tensors, "ssm_conv1d.weight", channels, 1, taps):
        changes[name] = _computed(tensor, (channels, taps))
    for name, tensor in _each(tensors, "ssm_a.weight", rates_shape[0]):
        rates = _computed(tensor, rates_shape, np.errstate(over="ignore")(lambda x: -np.exp(x)))
        changes |= {name: None, name.removesuffix(".weight"): rates}
    return changes


def _each(tensors: Tensors, part: str, *shape: int | None) -> Iterator[tuple[str, Tensor]]:
    """Every layer's tensor `part`, which must have `shape`; None stands for any size."""
    for name, tensor in tensors.items():
        if name.endswith(f".{part}"):
            if mismatch := tensor.mismatch(shape, "the config calls"):
                raise ModelError(mismatch)
            yield name, tensor


def _computed(
    tensor: Tensor, shape: tuple[int, ...], function: Callable[[Floats], Floats] = np.asarray
) -> Tensor:
    """`function` of a small tensor, in F32 and in another shape."""

    def source(start: int, stop: int) -> Bytes:
        return function(tensor.floats()).reshape(-1, shape[-1])[start:stop].view(np.uint8)

    return Tensor(tensor.name, F32, shape, source)


def _gather_columns(tensor: Tensor, columns: Indices) -> Tensor:
    if tensor.type.quantized:
        raise ModelError(f"tensor {tensor.name} must hold floats, not {tensor.type.name}")

    def source(start: int, stop: int) -> Bytes:
        elements = tensor.read(start, stop).view(f"u{tensor.type.block_bytes}")
        return elements.take(columns, axis=1).view(np.uint8)

    return replace(tensor, source=source)
