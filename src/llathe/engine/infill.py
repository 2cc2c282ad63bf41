"""Builds a fill-in-the-middle (FIM) request that fits an engine's context."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from llathe.engine.engine import Engine
from llathe.engine.options import Options
from llathe.engine.sampling.healing import split_tail
from llathe.text.infill import Infill, InfillPrompt

ANSWER_TOKENS = 256
"""Room that is reserved for the answer when `max_tokens` sets no limit."""


def plan_infill(
    engine: Engine,
    prefix: str,
    suffix: str,
    options: Options,
    surroundings: Mapping[str, Any] | None = None,
    max_prompt_tokens: int | None = None,
) -> tuple[InfillPrompt, Options]:
    """The FIM prompt, and `options` with the tokens that end its answer and those healed.

    `surroundings` are the files and names that `Infill.prompt` takes. The prompt is trimmed to
    leave room for the answer, and to `max_prompt_tokens`.
    """
    infill, context = Infill(engine.tokenizer), engine.context
    answer = ANSWER_TOKENS if options.max_tokens < 0 else options.max_tokens
    budget = min(context - min(answer, context // 2), max_prompt_tokens or context)
    heal = partial(split_tail, engine.tokenizer) if options.heals(by_default=True) else None
    prompt = infill.prompt(prefix, suffix, budget=budget, heal=heal, **surroundings or {})
    ends = options.end_tokens | infill.end_tokens
    return prompt, replace(options, end_tokens=ends, token_healing=False, healed=prompt.healed)
