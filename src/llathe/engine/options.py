"""The sampling and stopping options of a generation request, and their validation."""

import math
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any

from llathe.errors import RequestError

LARGEST = sys.float_info.max
# Far past any use, and small enough that the sampler's arithmetic stays finite.
LARGEST_SETTING = 1e6
SEEDS = 2**64


@dataclass(frozen=True)
class Options:
    """One request's options: what vLLM calls sampling parameters.

    The defaults are llama.cpp's, and so is -1 for "no limit" and "any seed".
    """

    max_tokens: int = -1
    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    typical_p: float = 1.0
    tfs_z: float = 1.0
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    mirostat: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = -1
    stop: tuple[str, ...] = ()
    end_tokens: frozenset[int] = frozenset()
    ignore_eos: bool = False
    logprobs: bool = False
    top_logprobs: int = 0
    prompt_logprobs: bool = False
    json_schema: Any = None
    grammar: str | None = None
    speculate: bool = True
    cache_prompt: bool = True

    @property
    def constrained(self) -> bool:
        return self.json_schema is not None or self.grammar is not None

    @classmethod
    def parse(cls, given: Mapping[str, object]) -> "Options":
        """Validate a caller's keyword arguments. None stands for the default."""
        names = [field.name for field in fields(cls)]
        for name in given:
            if name not in names:
                near = get_close_matches(name, names, n=1)
                hint = f"did you mean {near[0]}?" if near else f"choose from {', '.join(names)}"
                raise RequestError(f"there is no option {name!r}: {hint}")
        return cls(**{name: _check(name, x) for name, x in given.items() if x is not None})


def _check(name: str, value: Any) -> Any:
    match name:
        case "max_tokens" | "top_k" | "repeat_last_n":
            return whole_number(name, value, -1)
        case "top_logprobs":
            return whole_number(name, value, 0)
        case "mirostat":
            return whole_number(name, value, 0, 2)
        case "seed":
            return whole_number(name, value, -SEEDS // 2, SEEDS - 1)
        case "temperature":
            return _number(name, value, -LARGEST, LARGEST, "a finite number")
        case "top_p" | "min_p" | "typical_p" | "tfs_z":
            return _number(name, value, 0, 1)
        case "repeat_penalty":
            return _number(name, value, 1 / LARGEST_SETTING, LARGEST_SETTING)
        case "presence_penalty" | "frequency_penalty":
            return _number(name, value, -LARGEST_SETTING, LARGEST_SETTING)
        case "mirostat_tau" | "mirostat_eta":
            return _number(name, value, 0, LARGEST_SETTING)
        case "logit_bias":
            return _biases(name, value)
        case "stop":
            return _strings(name, [value] if isinstance(value, str) else value)
        case "end_tokens":
            return _tokens(name, value)
        case "json_schema" | "grammar":
            return value  # Only compiling them can tell.
    return flag(name, value)


def whole_number(name: str, value: object, least: int, most: int | None = None) -> int:
    """`value` as an int, or a RequestError about `name` if it is none or is out of range."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= least and (most is None or number <= most):
            return number
    bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
    raise RequestError(f"{name} must be a whole number {bounds}, not {value!r:.60}")


def flag(name: str, value: object) -> bool:
    """`value` if it is a bool, or else a RequestError about `name`."""
    if not isinstance(value, bool):
        raise RequestError(f"{name} must be True or False, not {value!r:.60}")
    return value


def _number(name: str, value: Any, least: float, most: float, wanted: str = "") -> float:
    if isinstance(value, Real) and not isinstance(value, bool):
        # A huge int overflows as a float, and a NumPy float overflows against the bounds.
        number = value if isinstance(value, int) else float(value)
        if least <= number <= most:
            return float(number)
    wanted = wanted or f"a number from {least:g} to {most:g}"
    raise RequestError(f"{name} must be {wanted}, not {value!r:.60}")


def _strings(name: str, value: object) -> tuple[str, ...]:
    if not isinstance(value, Sequence) or not all(isinstance(x, str) and x for x in value):
        raise RequestError(f"{name} must be a string or a list of strings, none of them empty")
    return tuple(value)


def _tokens(name: str, value: object) -> frozenset[int]:
    if not isinstance(value, Collection) or isinstance(value, str | bytes):
        raise RequestError(f"{name} must be a list of token ids, not {value!r:.60}")
    return frozenset(whole_number(f"a token id in {name}", token, 0) for token in value)


def _biases(name: str, value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise RequestError(f"{name} must map token ids to numbers, not {value!r:.60}")
    return {
        whole_number(f"a token id in {name}", token, 0): (
            -math.inf
            if isinstance(bias, Real) and bias == -math.inf
            else _number(f"a value in {name}", bias, -LARGEST, LARGEST, "finite or -inf")
        )
        for token, bias in value.items()
    }
