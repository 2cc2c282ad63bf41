"""Llama 4's scaling of queries by position, which keeps attention sharp in long contexts."""

from collections.abc import Callable

import numpy as np

from llathe.errors import ModelError
from llathe.graph import Node, ScaleByPosition
from llathe.models.rotary import original_context
from llathe.models.transformer import Transformer

MOST_PERIODS = 2**20


def query_scaling(model: Transformer) -> Callable[[Node], Node] | None:
    """queries * (1 + beta * ln(1 + position // period)), or None if the factor is always 1."""
    settings = model.settings
    beta = settings.number("attention.temperature_scale", 0, least=0)
    period = settings.integer("attention.temperature_length", 0, least=0)
    period = period or original_context(settings)
    periods = -(-model.context // period)
    if not beta or periods == 1:
        return None
    if periods > MOST_PERIODS:
        raise ModelError(
            f"{model.checkpoint.path} scales its queries anew every {period} positions, "
            f"which is too often for a context of {model.context}"
        )
    factors = (1 + beta * np.log1p(np.arange(periods))).astype(np.float32)
    return lambda queries: ScaleByPosition(queries, factors, period)
