"""The layers of a mixture of experts: routed experts with their router, and shared experts."""

from dataclasses import replace

import numpy as np

from llathe.errors import ModelError
from llathe.formats.stacks import halves, reshaped, stack
from llathe.formats.tensor import Bytes, Floats, Tensor
from llathe.graph import Experts, Gate, Linear, Node, Router
from llathe.models.block import Block
from llathe.models.transformer import Transformer

SOFTMAX, SIGMOID = 1, 2
"""The values of GGUF's `expert_gating_func`."""
PUBLISHED_GROUPS = {(60, 160): (8, 3), (61, 256): (8, 4)}
"""DeepSeek's groups and groups used, by layers and experts. Older files leave them out."""


def softmax_router(model: Transformer, *, renormalize: bool = True) -> Router:
    """Takes the top of a softmax. `renormalize` applies where the file does not say."""
    used = model.settings.integer("expert_used_count", most=expert_count(model))
    return Router(used, "softmax", model.settings.flag("expert_weights_norm", renormalize))


def grouped_router(block: Block) -> Router:
    """DeepSeek's. V2 ranks a group by its best softmax score, and V3 by its two best sigmoids."""
    model, settings = block.model, block.model.settings
    # Some files of GLM do not name the function. Only sigmoid routers have a selection bias.
    usual = SIGMOID if block.has("exp_probs_b.bias") else SOFTMAX
    function = settings.integer("expert_gating_func", 0, least=0, most=SIGMOID) or usual
    groups, groups_used = PUBLISHED_GROUPS.get((model.depth, expert_count(model)), (1, 1))
    groups = settings.integer("expert_group_count", groups, least=0) or 1
    groups_used = settings.integer("expert_group_used_count", groups_used) if groups > 1 else 1
    return replace(
        softmax_router(model, renormalize=False),
        scoring="sigmoid" if function == SIGMOID else "softmax",
        scale=settings.number("expert_weights_scale", 0, least=0) or 1,
        groups=groups,
        groups_used=groups_used,
        group_leaders=2 if function == SIGMOID and groups > 1 else 1,
    )


def expert_count(model: Transformer) -> int:
    return model.settings.integer("expert_count")


def routed_experts(
    block: Block,
    x: Node,
    activation: Gate,
    router: Router,
    *,
    routed_by: Node | None = None,
    gated: bool = True,
) -> Node:
    """The weighted sum of the experts that `router` chooses: [rows, width] to [rows, width].

    The router reads `routed_by` if it is given, and otherwise `x`. Experts that are not `gated`
    are down(activation(up(x))).
    """
    model, count = block.model, expert_count(block.model)
    name = block.named("ffn_gate_inp")
    weight = model.tensor(f"{name}.weight", None, model.width)
    if weight.rows != count:
        model.settings.refuse("expert_count", f"{weight.rows}, the rows of tensor {weight.name}")
    logits = Linear(routed_by or x, _finite(model, weight), _router_bias(model, name))
    router = replace(router, bias=_router_bias(model, block.named("exp_probs_b")))

    if not gated:
        gate, up = None, _matrices(block, "ffn_up", None, x.width)
    elif model.has(fused := block.named("ffn_gate_up_exps.weight")):
        gate, up = halves(model.tensor(fused, count, None, x.width))
    else:
        gate = _matrices(block, "ffn_gate", None, x.width)
        up = _matrices(block, "ffn_up", *gate.shape[1:])
    down = _matrices(block, "ffn_down", x.width, up.shape[1])
    biases = [
        _biases(block, name, tensor) if tensor else None
        for name, tensor in (("ffn_gate", gate), ("ffn_up", up), ("ffn_down", down))
    ]
    return Experts(x, logits, router, gate, up, down, activation, *biases)


def has_dense_mlp(block: Block) -> bool:
    """Whether the layer has one MLP in place of experts, as the first layers of some models do."""
    return not block.model.has_experts or _has_mlp(block, "")


def has_shared_expert(block: Block) -> bool:
    return _has_mlp(block, "_shexp")


def shared_expert(block: Block, x: Node) -> Node:
    """The SwiGLU MLP that every token goes through, beside its routed experts."""
    return block.gated_mlp(x, "silu", suffix="_shexp")


def gated_shared_expert(block: Block, x: Node) -> Node:
    """A shared expert times the sigmoid of a logit of its own: a mixture of one."""
    model, name = block.model, block.named("ffn_gate_inp_shexp.weight")
    weight = model.tensor(name, 1, x.width)
    gate = model.tensor(block.named("ffn_gate_shexp.weight"), None, x.width)
    up = model.tensor(block.named("ffn_up_shexp.weight"), *gate.shape)
    down = model.tensor(block.named("ffn_down_shexp.weight"), model.width, gate.rows)
    gate, up, down = (reshaped(tensor, 1, tensor.rows) for tensor in (gate, up, down))
    logit = Linear(x, _finite(model, weight))
    return Experts(x, logit, Router(1, "sigmoid", renormalize=False), gate, up, down, "silu")


def _has_mlp(block: Block, suffix: str) -> bool:
    """Any one of its tensors counts, so that the lack of another is an error."""
    return any(block.has(f"ffn_{part}{suffix}.weight") for part in ("gate", "up", "down"))


def _matrices(block: Block, name: str, *shape: int | None) -> Tensor:
    """One projection of every expert: [experts, *shape]. Old files have a tensor for each."""
    model, count, name = block.model, expert_count(block.model), block.named(name)
    if not any(block.has(f"ffn_{part}.0.weight") for part in ("gate", "up")):
        return model.tensor(f"{name}_exps.weight", count, *shape)
    matrices = [model.tensor(f"{name}.{expert}.weight", *shape) for expert in range(count)]
    return stack(f"{name}_exps.weight", matrices)


def _biases(block: Block, name: str, matrices: Tensor) -> Floats | None:
    name = block.named(f"{name}_exps.bias")
    return block.model.tensor(name, *matrices.shape[:2]).floats() if block.model.has(name) else None


def _router_bias(model: Transformer, name: str) -> Floats | None:
    if not model.has(name := f"{name}.bias"):
        return None
    values: Floats = _finite(model, model.tensor(name, expert_count(model))).floats()[0]
    return values


def _finite(model: Transformer, tensor: Tensor) -> Tensor:
    """A router's tensor, checked as it is read. One NaN in it would spoil every token."""
    path = model.checkpoint.path

    def source(start: int, stop: int) -> Bytes:
        rows = tensor.read(start, stop)
        if start == stop:
            return rows
        flat = Tensor.from_bytes(tensor.name, tensor.type, (len(rows), tensor.columns), rows)
        if not np.isfinite(flat.floats()).all():
            raise ModelError(
                f"{path} is damaged: the router's tensor {tensor.name} holds NaN or infinity"
            )
        return rows

    return Tensor(tensor.name, tensor.type, tensor.shape, source)
