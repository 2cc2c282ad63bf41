"""Quantization mixes such as Q4_K_M: the type of each tensor, by llama-quantize's rules."""

import re

from llathe.errors import RequestError
from llathe.formats.checkpoint import Checkpoint
from llathe.formats.fields import Fields
from llathe.formats.tensor import (
    BF16,
    F16,
    MXFP4,
    Q4_0,
    Q4_K,
    Q5_0,
    Q5_1,
    Q5_K,
    Q6_K,
    Q8_0,
    Tensor,
    TensorType,
)
from llathe.frozen import Frozen

KEPT = re.compile(
    r"(_norm|^position_embd|^token_types|^per_layer_model_proj|\.ffn_gate_inp(_shexp)?"
    r"|\.ssm_conv1d|\.conv)\.weight$"
)
EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")
LAYER_MATRIX = re.compile(r"blk\.(\d{1,9})\.(\w+?)(_exps|_shexp|\.\d+)?\.weight")
"""Its groups are the layer, the matrix's role, and whose it is if it is an expert's."""
VALUES = ("attn_v", "attn_qkv", "attn_qkv_gate", "attn_kv_b")
FALLBACKS = {Q4_K: Q5_0, Q5_K: Q5_1, Q6_K: Q8_0}
"""For rows that do not divide into a type's blocks. The last resort is F16."""


class Mix(Frozen):
    """A mix's tensor types: `usual` for most matrices, and `output` for the LM head."""

    file_type: int
    """GGUF's `general.file_type`."""
    usual: TensorType
    output: TensorType
    boosted: TensorType
    """For values and ffn_down, in about half of the layers."""
    experts: TensorType | None = None
    """For all routed experts, if they differ from other matrices."""

    def type_of(self, tensor: Tensor, checkpoint: Checkpoint) -> TensorType:
        name = tensor.name
        if len(tensor.shape) < 2 or not name.endswith("weight") or KEPT.search(name):
            return tensor.type
        type = self._wanted(name, checkpoint)
        while tensor.columns % type.block_size:
            type = FALLBACKS.get(type, F16)
        return type

    def _wanted(self, name: str, checkpoint: Checkpoint) -> TensorType:
        tied = "output.weight" not in checkpoint.tensors
        if name in (EMBEDDINGS if tied else ("output.weight",)):
            return self.output
        if not self.usual.quantized or not (match := LAYER_MATRIX.fullmatch(name)):
            return self.usual
        layer, role, owner = int(match[1]), match[2], match[3]
        if self.experts and owner and owner != "_shexp":
            return self.experts
        metadata, where = checkpoint.metadata, str(checkpoint.path)
        family = Fields(metadata, where).text("general.architecture")
        settings = Fields(metadata, where, f"{family}.")
        # Beside Mixtral's eight large experts, more bits for attention cost little.
        if (experts := settings.integer("expert_count", 0, least=0)) == 8:
            if role in (*VALUES, "attn_k"):
                return Q8_0
            if role == "attn_output" and self.usual == Q4_K:
                return Q5_K
        if role not in (*VALUES, "ffn_down"):
            return self.usual
        layers = settings.integer("block_count")
        # In a hybrid, not every layer has such a matrix, and only those that do are counted.
        if role in VALUES:
            having = _layers_with(checkpoint, VALUES)
            place, count = having.index(layer), len(having)
        elif experts > 1:
            place, count = layer, layers
        else:
            place, count = _layers_with(checkpoint, (role,)).index(layer), layers
        if not count // 8 <= place < 7 * count // 8 or (place - count // 8) % 3 == 2:
            return self.boosted
        if layers != 80 or any(".ssm_" in other for other in checkpoint.tensors):
            return self.usual
        # In the 70B models eight heads share their values, so a further bit costs little.
        heads = settings.integer("attention.head_count")
        is_70b = settings.integer("attention.head_count_kv", heads) < heads
        return Q5_K if is_70b and role in VALUES and self.usual == Q4_K else self.usual


def _layers_with(checkpoint: Checkpoint, roles: tuple[str, ...]) -> list[int]:
    matches = map(LAYER_MATRIX.fullmatch, checkpoint.tensors)
    return sorted({int(match[1]) for match in matches if match and match[2] in roles})


MIXES = {
    "F16": Mix(1, F16, F16, F16),
    "BF16": Mix(32, BF16, BF16, BF16),
    "Q8_0": Mix(7, Q8_0, Q8_0, Q8_0),
    "Q4_0": Mix(2, Q4_0, Q6_K, Q4_0),
    "Q4_K_M": Mix(15, Q4_K, Q6_K, Q6_K),
    "Q5_K_M": Mix(17, Q5_K, Q6_K, Q6_K),
    "Q6_K": Mix(18, Q6_K, Q6_K, Q6_K),
    "MXFP4_MOE": Mix(38, Q8_0, Q8_0, Q8_0, experts=MXFP4),
}
ALIASES = {"Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}


def find_mix(name: str) -> Mix:
    if not (mix := MIXES.get(ALIASES.get(name.upper(), name.upper()))):
        raise RequestError(f"cannot quantize to {name!r:.40}: choose from {', '.join(MIXES)}")
    return mix
