"""Brings a folder's experts to GGUF's layout: one stack [experts, rows, columns] a projection."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from llathe.errors import ModelError
from llathe.formats.fields import Fields
from llathe.formats.model_type import Keys, Tensors
from llathe.formats.stacks import halves, stack
from llathe.formats.tensor import Tensor

ONE_EXPERT = re.compile(r"(.+\.experts)\.(0|[1-9]\d{0,8})\.(.+)")
GATE_AND_UP = re.compile(r"blk\.\d+\.ffn_gate_up_(exps|shexp)\.weight")


def expert_keys(config: Fields) -> Keys:
    """How many experts a layer has and a token uses, for `ModelType.extra_keys`."""
    count = config.integer("num_local_experts")
    used = config.integer("num_experts_per_tok", most=count)
    return {"expert_count": count, "expert_used_count": used}


def stack_experts(folder: Path, stored: Tensors, count: int) -> Tensors:
    """Replaces each `experts.N.NAME`, for N below `count`, with one tensor `experts.NAME`."""
    tensors = {}
    groups: dict[tuple[str, str], dict[int, Tensor]] = defaultdict(dict)
    for name, tensor in stored.items():
        if count and (match := ONE_EXPERT.fullmatch(name)):
            groups[match[1], match[3]][int(match[2])] = tensor
        else:
            tensors[name] = tensor
    for (module, part), experts in groups.items():
        if max(experts) >= count:
            raise ModelError(
                f"{folder} has tensor {experts[max(experts)].name}, "
                f"but its config gives only {count} experts"
            )
        if len(experts) < count:
            missing = next(index for index in range(count) if index not in experts)
            raise ModelError(
                f"{folder} lacks tensor {module}.{missing}.{part}: its config gives {count} experts"
            )
        if (name := f"{module}.{part}") in tensors:
            raise ModelError(f"{folder} holds both {name} and a tensor for each of its experts")
        tensors[name] = stack(name, [experts[index] for index in range(count)])
    return tensors


def split_gate_and_up(tensors: Tensors) -> Tensors:
    """Splits experts' fused projections, which llama.cpp reads for only some families."""
    result = {}
    for name, tensor in tensors.items():
        if not GATE_AND_UP.fullmatch(name):
            result[name] = tensor
            continue
        for part, half in zip(("gate", "up"), halves(tensor), strict=True):
            result[name.replace("gate_up", part)] = replace(
                half, name=name.replace("gate_up", part)
            )
    return result
