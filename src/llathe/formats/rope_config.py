"""Translates the RoPE settings of a config.json, in transformers 4's layout or 5's."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llathe.formats.fields import Fields
from llathe.formats.tensor import Floats

ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope", "su")
SHARED_KEYS = ("rope_theta", "partial_rotary_factor")
ORIGINAL_CONTEXT = "original_max_position_embeddings"


def translate_rope(config: Fields, head_size: int) -> tuple[dict[str, Any], dict[str, Floats]]:
    """GGUF's `rope.*` keys, and the tensors of factors that divide the frequencies."""
    rope, local = _parameters(config)
    base = rope.number("rope_theta")
    dimensions = int(head_size * rope.number("partial_rotary_factor", 1, most=1))
    keys: dict[str, Any] = {"freq_base": base, "dimension_count": dimensions}
    if "rope_theta" in local:
        local.choice("rope_type", ("default",), "default")
        keys["freq_base_swa"] = local.number("rope_theta")

    context = config.integer("max_position_embeddings")
    original = config.integer(ORIGINAL_CONTEXT, rope.integer(ORIGINAL_CONTEXT, context), least=2)
    kind = rope.choice("rope_type" if "rope_type" in rope else "type", ROPE_TYPES, "default")
    vectors = {}
    # Phi-3's first releases called LongRoPE "su" and "yarn".
    if kind in ("longrope", "su") or "long_factor" in rope:
        stretch = max(rope.number("factor", context / original), 1)
        scale = math.sqrt(1 + math.log(stretch) / math.log(original))
        keys["scaling.type"] = "longrope"
        keys["scaling.attn_factor"] = rope.number("attention_factor", scale)
        for length in ("long", "short"):
            factors = rope.array(f"{length}_factor", (float, int), dimensions // 2)
            if not all(1e-30 <= factor <= 1e30 for factor in factors):
                rope.refuse(f"{length}_factor", "a list of positive numbers")
            vectors[f"rope_factors_{length}.weight"] = np.array(factors, np.float32)
    elif kind == "linear":
        keys |= {"scaling.type": "linear", "scaling.factor": rope.number("factor")}
    elif kind == "yarn":
        keys |= _yarn(rope, rope.number("factor", context / original))
    elif kind == "llama3":
        frequencies = base ** -(np.arange(0, dimensions, 2) / dimensions)
        vectors["rope_freqs.weight"] = _llama3_factors(rope, frequencies * original / math.tau)
    keys["scaling.original_context_length"] = original
    return {f"rope.{key}": value for key, value in keys.items()}, vectors


def rope_parameters(config: Fields) -> Fields:
    """The RoPE parameters of the full-attention layers, from either layout."""
    return _parameters(config)[0]


def yarn_growth(factor: float, mscale: float) -> float:
    """YaRN's magnitude for a context that is stretched by `factor`."""
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def yarn_attention_factor(config: Fields, mscale_all_dim: float) -> dict[str, Any]:
    """`attn_factor` for a family whose graph divides YaRN's magnitude by `mscale_all_dim`'s."""
    keys, _ = translate_rope(config, config.integer("head_dim"))
    if keys.get("rope.scaling.type") != "yarn":
        return {}
    growth = yarn_growth(keys["rope.scaling.factor"], mscale_all_dim)
    return {"rope.scaling.attn_factor": keys["rope.scaling.attn_factor"] * growth}


def _parameters(config: Fields) -> tuple[Fields, Fields]:
    """The RoPE parameters of the full-attention layers, and of the sliding-window ones."""
    older, newer = config.section("rope_scaling"), config.section("rope_parameters")
    local = Fields({"rope_theta": config.values.get("rope_local_base_freq")}, config.where)
    if "full_attention" in newer or "sliding_attention" in newer:
        newer, local = newer.section("full_attention"), newer.section("sliding_attention")
    # People add `rope_scaling` to a config of either layout, as model cards tell them to.
    rope = older if older.values else newer
    shared = {key: part.get(key) for part in (config, newer) for key in SHARED_KEYS if key in part}
    return Fields({**shared, **rope.values}, config.where), local


def _yarn(rope: Fields, factor: float) -> dict[str, Any]:
    growth = partial(yarn_growth, factor)
    mscale, mscale_all = (rope.number(key, 0, least=0) for key in ("mscale", "mscale_all_dim"))
    usual = growth(mscale) / growth(mscale_all) if mscale and mscale_all else growth(1)
    return {
        "scaling.type": "yarn",
        "scaling.factor": factor,
        "scaling.attn_factor": rope.number("attention_factor", usual) / growth(1),
        "scaling.yarn_beta_fast": rope.number("beta_fast", 32),
        "scaling.yarn_beta_slow": rope.number("beta_slow", 1),
        "scaling.yarn_truncate": rope.flag("truncate", True),
    }


def _llama3_factors(rope: Fields, turns: NDArray[np.float64]) -> Floats:
    """Llama 3's frequency divisors, from each pair's full `turns` over the original context."""
    few, many = rope.number("low_freq_factor", 1), rope.number("high_freq_factor", 4)
    kept = np.interp(turns, [few, many], [0, 1])
    return np.asarray(1 / (kept + (1 - kept) / rope.number("factor")), np.float32)
