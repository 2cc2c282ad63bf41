"""What a request to fill in the middle asks of an engine."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from llathe.engine.engine import Engine
from llathe.engine.options import Options
from llathe.text.infill import Infill, InfillPrompt

ANSWER_TOKENS = 256
"""What the prompt leaves of the context, if `max_tokens` does not say."""


def plan_infill(
    engine: Engine,
    prefix: str,
    suffix: str,
    options: Options,
    surroundings: Mapping[str, Any] | None = None,
    most_tokens: int | None = None,
) -> tuple[InfillPrompt, Options]:
    """The prompt, and `options` with the tokens that end its answer.

    `surroundings` are the files and names that `Infill.prompt` takes.
    """
    infill, context = Infill(engine.tokenizer), engine.context
    answer = ANSWER_TOKENS if options.max_tokens < 0 else options.max_tokens
    budget = min(context - min(answer, context // 2), most_tokens or context)
    prompt = infill.prompt(prefix, suffix, budget=budget, **surroundings or {})
    return prompt, replace(options, end_tokens=options.end_tokens | infill.end_tokens)
