"""A mixture of experts: a router chooses a few gated MLPs for each token, and weighs them."""

from functools import cached_property
from typing import Literal, get_args

from llathe.formats.tensor import Floats, Tensor
from llathe.frozen import Frozen
from llathe.graph.cost import Cost
from llathe.graph.ops import Activation, Node, require

Scoring = Literal["softmax", "sigmoid"]
Gate = Literal[Activation, "clamped"]
"""`clamped` is gpt-oss's SwiGLU: (u + 1) * g * sigmoid(1.702 g), where g is the gate cut off above
GATE_LIMIT, and u is `up` cut off on both sides. The others are activation(gate) * up."""
GATE_LIMIT, GATE_SLOPE = 7.0, 1.702
MOST_EXPERTS = 4096


class Router(Frozen, eq=False):
    """Turns a token's logits into its `used` experts and their weights.

    The scores are `scoring` of the logits. Experts rank by score plus `bias`, and a tie goes to the
    lower index. Only the best `groups_used` of `groups` equal groups take part, and a group ranks
    by the sum of its `group_leaders` best. The weights are the chosen scores, divided by their sum
    if `renormalize`, times `scale` and each expert's own of `expert_scales`.
    """

    used: int
    scoring: Scoring = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    bias: Floats | None = None
    groups: int = 1
    groups_used: int = 1
    group_leaders: int = 1
    expert_scales: Floats | None = None

    def check(self, experts: int) -> None:
        require(self.scoring in get_args(Scoring), f"a router cannot score by {self.scoring!r}")
        require(experts <= MOST_EXPERTS, f"a layer has {experts} experts, over {MOST_EXPERTS}")
        require(
            0 < self.groups_used <= self.groups
            and experts % self.groups == 0
            and 0 < self.group_leaders <= experts // self.groups,
            f"{experts} experts do not form {self.groups} groups, "
            f"of which {self.groups_used} are chosen by their best {self.group_leaders}",
        )
        eligible = experts // self.groups * self.groups_used
        require(0 < self.used <= eligible, f"a token cannot use {self.used} of {eligible} experts")
        for name, values in (("bias", self.bias), ("list of scales", self.expert_scales)):
            require(
                values is None or values.shape == (experts,),
                f"the router's {name} does not have {experts} values",
            )


class Experts(Node):
    """The sum of weight * down(activation(gate(x), up(x))) over a token's experts, best first.

    `gate` and `up` are [experts, hidden, x.width], `down` is [experts, width, hidden], and each
    bias is [experts, its matrix's rows]. `logits` has a column for each expert. A token with a NaN
    among its scores gets NaN. Without a `gate`, an expert is down(activation(up(x))).
    """

    x: Node
    logits: Node
    router: Router
    gate: Tensor | None
    up: Tensor
    down: Tensor
    activation: Gate
    gate_bias: Floats | None = None
    up_bias: Floats | None = None
    down_bias: Floats | None = None

    def __post_init__(self) -> None:
        self.router.check(self.count)
        require(self.activation in get_args(Gate), f"there is no gate {self.activation!r}")
        require(
            self.gate is not None or self.activation != "clamped", "clamped experts need a gate"
        )
        for tensor in self.matrices:
            require(len(tensor.shape) == 3, f"tensor {tensor.name} is not a stack of matrices")
        inward, outward = (self.hidden, self.x.width), (self.width, self.hidden)
        sizes = [inward] * (len(self.matrices) - 1) + [outward]
        for tensor, bias, size in zip(self.matrices, self.biases, sizes, strict=True):
            shape = (self.count, *size)
            require(
                tensor.shape == shape,
                f"tensor {tensor.name} has shape {list(tensor.shape)}, not {list(shape)}",
            )
            require(
                bias is None or bias.shape == shape[:2],
                f"the bias of {tensor.name} does not have shape {list(shape[:2])}",
            )

    @cached_property
    def width(self) -> int:
        return self.down.shape[1]

    @property
    def count(self) -> int:
        return self.logits.width

    @property
    def hidden(self) -> int:
        return self.matrices[0].shape[1]

    @property
    def matrices(self) -> tuple[Tensor, ...]:
        return (self.gate, self.up, self.down) if self.gate else (self.up, self.down)

    @property
    def biases(self) -> tuple[Floats | None, ...]:
        return (self.gate_bias, self.up_bias, self.down_bias)[-len(self.matrices) :]

    @property
    def cost(self) -> Cost:
        size, used = sum(tensor.nbytes for tensor in self.matrices), self.router.used
        weights = sum(tensor.rows * tensor.columns for tensor in self.matrices)
        return Cost(size, weights // self.count * used, share_per_token=used / self.count)
