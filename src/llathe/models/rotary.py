"""RoPE frequencies, with linear, Llama 3, YaRN and LongRoPE scaling."""

import math

import numpy as np
from numpy.typing import NDArray

from llathe.errors import ModelError
from llathe.formats.fields import Fields
from llathe.formats.rope_config import yarn_growth
from llathe.graph import Rotary
from llathe.models.transformer import Transformer

Doubles = NDArray[np.float64]
SCALING_TYPES = ("none", "linear", "yarn", "longrope")


def rotary(
    model: Transformer,
    *,
    interleaved: bool = False,
    truncate: bool = True,
    mscale_all_dim: float = 0,
) -> Rotary:
    """The model's RoPE, with any scaling applied. `interleaved` rotates adjacent pairs.

    `truncate` is whether the ends of YaRN's ramp are rounded, where the file does not say.
    YaRN's magnitude is divided by that of `mscale_all_dim`.
    """
    settings = model.settings
    base = settings.number("rope.freq_base", 10000, least=2)
    frequencies = _frequencies(model, base)
    frequencies /= _stored_factors(model, len(frequencies))
    scale = settings.number("rope.scaling.attn_factor", 1)

    kind, factor = _scaling(settings)
    if kind == "linear":
        frequencies /= factor
    elif kind == "yarn":
        slowed = _yarn_ramp(settings, base, len(frequencies), truncate)
        frequencies *= 1 - slowed + slowed / factor
        scale *= yarn_growth(factor, 1) / yarn_growth(factor, mscale_all_dim)
    return Rotary(tuple(frequencies.tolist()), interleaved, scale)


def window_rotary(model: Transformer) -> Rotary:
    """The RoPE of sliding-window layers, which has its own base and no scaling."""
    base = model.settings.number("rope.freq_base_swa", 10000, least=2)
    return Rotary(tuple(_frequencies(model, base).tolist()), interleaved=False)


def yarn_magnitude(model: Transformer, mscale: float) -> float:
    """The factor by which YaRN enlarges queries and keys, or 1 for a model without it."""
    kind, factor = _scaling(model.settings)
    return yarn_growth(factor, mscale) if kind == "yarn" else 1


def _scaling(settings: Fields) -> tuple[str, float]:
    kind = settings.choice("rope.scaling.type", SCALING_TYPES, "linear")
    older_factor = settings.number("rope.scale_linear", 0, least=0)
    return kind, settings.number("rope.scaling.factor", older_factor, least=0) or 1


def _frequencies(model: Transformer, base: float) -> Doubles:
    size = model.head_size
    dimensions = model.settings.integer("rope.dimension_count", size, least=2, most=size)
    if dimensions % 2:
        model.settings.refuse("rope.dimension_count", "even")
    return base ** -(np.arange(0, dimensions, 2, dtype=np.float64) / dimensions)


def original_context(settings: Fields) -> int:
    original = settings.integer("rope.scaling.original_context_length", 0, least=0)
    return original or settings.integer("context_length")


def _stored_factors(model: Transformer, pairs: int) -> Doubles:
    """Llama 3's divisors of the frequencies, or one of LongRoPE's two sets.

    The set is chosen once, by the context: cached keys are useless after a switch.
    """
    name = "rope_freqs.weight"
    if model.has("rope_factors_long.weight") or model.has("rope_factors_short.weight"):
        limit = original_context(model.settings)
        chosen, other = ("long", "short") if model.context > limit else ("short", "long")
        name = f"rope_factors_{chosen}.weight"
        model.tensor(f"rope_factors_{other}.weight", pairs)
        model.notes.append(
            f"LongRoPE uses its {chosen} factors; the short ones are for a context up to {limit}"
        )
    elif not model.has(name):
        return np.ones(pairs)
    factors = model.vector(name, pairs)
    if not (np.isfinite(factors) & (factors > 0)).all():
        raise ModelError(f"{model.checkpoint.path}: tensor {name} must hold positive numbers")
    return factors.astype(np.float64)


def _yarn_ramp(settings: Fields, base: float, pairs: int, truncate: bool) -> Doubles:
    """YaRN's interpolation weight for each pair: 0 at high frequencies, rising to 1 at low ones."""

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original_context(settings) / (times * math.tau), base)

    first = pair_that_turns(settings.number("rope.scaling.yarn_beta_fast", 32))
    last = pair_that_turns(settings.number("rope.scaling.yarn_beta_slow", 1))
    if settings.flag("rope.scaling.yarn_truncate", truncate):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    return np.clip((np.arange(pairs, dtype=np.float64) - first) / max(last - first, 1e-3), 0, 1)
