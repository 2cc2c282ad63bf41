"""The recurrent layers of hybrid models, Gated DeltaNet and Mamba-2, with their projections."""

import numpy as np

from llathe.errors import ModelError
from llathe.formats.stacks import grouped_rows
from llathe.formats.tensor import Floats
from llathe.frozen import Frozen
from llathe.graph import Filter, GatedDeltaNet, Linear, Mamba2, Node, Norm
from llathe.graph.recurrence import LARGEST_HEAD, MOST_TAPS
from llathe.models.block import Block
from llathe.models.projections import select_outputs, split_groups
from llathe.models.transformer import Transformer


class ScanSizes(Frozen):
    """`values` is the width of all heads together. Each of `groups` has a query and a key."""

    heads: int
    groups: int
    key_size: int
    values: int
    taps: int

    @classmethod
    def of(cls, model: Transformer) -> "ScanSizes":
        settings = model.settings
        heads, groups = settings.integer("ssm.time_step_rank"), settings.integer("ssm.group_count")
        if heads % groups:
            settings.refuse("ssm.group_count", f"a divisor of the {heads} recurrent heads")
        if (values := settings.integer("ssm.inner_size")) % heads:
            settings.refuse("ssm.inner_size", f"a multiple of the {heads} recurrent heads")
        key_size = settings.integer("ssm.state_size", most=LARGEST_HEAD)
        taps = settings.integer("ssm.conv_kernel", least=2, most=MOST_TAPS)
        return cls(heads, groups, key_size, values, taps)

    @property
    def channels(self) -> int:
        return 2 * self.groups * self.key_size + self.values


def delta_net(block: Block, x: Node, *, tiled: bool) -> Node:
    """Gated DeltaNet: [rows, width] to [rows, width]. `tiled` is the order of its value heads."""
    model, sizes = block.model, ScanSizes.of(block.model)
    channels, gate = _channels_and_gate(block, x, sizes)
    strengths, steps = _strengths_and_steps(block, x, sizes)
    y = GatedDeltaNet(
        channels,
        gate,
        steps,
        _filter(block, sizes),
        _decay_rates(block, sizes.heads),
        block.finite("ssm_dt.bias", sizes.heads)[0],
        sizes.groups,
        strengths,
        block.finite("ssm_norm.weight", sizes.values // sizes.heads)[0],
        model.settings.number("attention.layer_norm_rms_epsilon"),
        tiled,
    )
    return model.linear(y, block.named("ssm_out"), model.width)


def mamba2(block: Block, x: Node) -> Node:
    """Mamba-2, whose gated result is normed by group: [rows, width] to [rows, width]."""
    model, sizes = block.model, ScanSizes.of(block.model)
    widths = sizes.values, sizes.channels, sizes.heads
    gate, channels, steps = model.fused_linear(x, block.named("ssm_in"), *widths)
    y = Mamba2(
        channels,
        gate,
        steps,
        _filter(block, sizes),
        _decay_rates(block, sizes.heads, 1),
        block.finite("ssm_dt.bias", sizes.heads)[0],
        sizes.groups,
        block.finite("ssm_d", sizes.heads, 1).ravel(),
    )
    weight = block.finite("ssm_norm.weight", sizes.groups, sizes.values // sizes.groups).ravel()
    epsilon = model.settings.number("attention.layer_norm_rms_epsilon")
    normed = Norm(y, weight, epsilon, groups=sizes.groups)
    return model.linear(normed, block.named("ssm_out"), model.width)


def _channels_and_gate(block: Block, x: Node, sizes: ScanSizes) -> list[Linear]:
    """From two matrices, from the two stacked, or from one whose rows go by group."""
    model, widths = block.model, (sizes.channels, sizes.values)
    if block.has("attn_qkv_gate.weight"):
        return model.fused_linear(x, block.named("attn_qkv_gate"), *widths)
    if block.has("ssm_in.weight"):
        y = model.linear(x, block.named("ssm_in"), sum(widths))
        key, values = sizes.key_size, sizes.values // sizes.groups
        *channels, gate = grouped_rows(y.width, key, key, values, values)
        return [select_outputs(y, np.concatenate(channels)), select_outputs(y, gate)]
    names = map(block.named, ("attn_qkv", "attn_gate"))
    return [model.linear(x, name, width) for name, width in zip(names, widths, strict=True)]


def _strengths_and_steps(block: Block, x: Node, sizes: ScanSizes) -> list[Linear]:
    """Beta and alpha, which files keep in the same three ways."""
    model, heads = block.model, sizes.heads
    if block.has("ssm_beta_alpha.weight"):
        return model.fused_linear(x, block.named("ssm_beta_alpha"), heads, heads)
    if block.has("ssm_ba.weight"):
        each = heads // sizes.groups
        return split_groups(model.linear(x, block.named("ssm_ba"), 2 * heads), each, each)
    return [model.linear(x, block.named(name), heads) for name in ("ssm_beta", "ssm_alpha")]


def _filter(block: Block, sizes: ScanSizes) -> Filter:
    weight = block.finite("ssm_conv1d.weight", sizes.channels, sizes.taps)
    if not block.has("ssm_conv1d.bias"):
        return Filter(weight)
    return Filter(weight, block.finite("ssm_conv1d.bias", sizes.channels)[0])


def _decay_rates(block: Block, *shape: int) -> Floats:
    rates = block.finite("ssm_a", *shape).ravel()
    if (rates > 0).any():
        path, name = block.model.checkpoint.path, block.named("ssm_a")
        raise ModelError(f"{path} is damaged: tensor {name} holds a positive decay rate")
    return rates
