"""Rewrites a schema's numeric keywords, which llguidance reads as doubles, to stay exact.

A bound that it cannot hold moves inwards, so that an answer always meets the original.
"""

import math
from collections.abc import Callable, Collection, Mapping
from decimal import ROUND_CEILING, ROUND_DOWN, Context, Decimal
from typing import Any

from llathe.text.grammars.probe import forced_text

BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")

# llguidance counts whole parts in int64. This is the last double that fits.
_LARGEST_INTEGER = 2**63 - 1024
_LARGEST_NUMBER = 10**18
# A double keeps any 15 digits, and 18 decimal places fit an int64.
_DIGITS = Context(prec=15, Emin=-4, rounding=ROUND_CEILING)
# The automaton for multipleOf has a state for each remainder.
_MOST_REMAINDERS = 10_000
_INTEGER_FORMATS = {f"int{n}": (-(2 ** (n - 1)), 2 ** (n - 1) - 1) for n in (8, 16, 32, 64)} | {
    f"uint{n}": (0, 2**n - 1) for n in (8, 16, 32, 64)
}


def check_exact(number: float) -> None:
    """Raise ValueError unless llguidance writes this very number where it is a `const`."""
    if abs(number) >= 2**63:
        exact = False
    elif isinstance(number, int):
        exact = float(number) == number
    else:
        short = _DIGITS.plus(Decimal(repr(number))) == Decimal(repr(number))
        exact = short or float(forced_text({"const": number}) or "nan") == number
    if not exact:
        raise ValueError(f"the number {number} cannot be enforced exactly: give it as a string")


def can_divide_by(steps: Collection[float]) -> bool:
    """Whether the automaton for the common multiples of `steps` is small enough to build."""
    decimals = [Decimal(repr(step)).normalize() for step in steps]
    places = max([0, *(-int(each.as_tuple().exponent) for each in decimals)])
    return math.lcm(*(int(each.scaleb(places)) for each in decimals)) <= _MOST_REMAINDERS


def number_keywords(
    schema: Mapping[str, Any], integer: bool, unenforced: Callable[[str], None]
) -> dict[str, Any]:
    """The bounds and `multipleOf` to give llguidance, for integers or for any number."""
    least, most = _INTEGER_FORMATS.get(schema.get("format", ""), (None, None))
    low = _lower(schema, "minimum", "exclusiveMinimum", least, 1)
    high = _lower(schema, "maximum", "exclusiveMaximum", most, -1)
    result: dict[str, Any] = {}
    if low and high and low == (high[0].copy_negate(), False) and not high[1]:
        check_exact(only := int(low[0]) if low[0] == int(low[0]) else float(low[0]))
        result = {"minimum": only, "maximum": only}
    elif low or high:
        bounds = (_integer_bounds if integer else _number_bounds)(low, high)
        empty = low and high and low[0] >= high[0].copy_negate()
        if empty:
            result = {"minimum": 1, "maximum": 0}
        elif bounds is None:
            for keyword in filter(schema.__contains__, BOUNDS):
                unenforced(keyword)
        else:
            result = bounds
    if step := schema.get("multipleOf"):
        multiple = {"multipleOf": step}
        if can_divide_by([step]) and forced_text(multiple) is not None:
            result |= multiple
        else:
            unenforced("multipleOf")
    return result


def with_shortened_bounds(keywords: dict[str, Any]) -> dict[str, Any]:
    """`number_keywords`, and the numbers that llguidance leaves out of their range.

    Those are a bound's first digits, such as 0.9 under a maximum of 0.99.
    """
    bounds = {key: keywords[key] for key in BOUNDS if key in keywords}
    ends = {key: Decimal(repr(bound)) for key, bound in bounds.items()}
    low = ends.get("minimum", ends.get("exclusiveMinimum", -math.inf))
    high = ends.get("maximum", ends.get("exclusiveMaximum", math.inf))
    shortened = {
        end.quantize(Decimal(10) ** -places, ROUND_DOWN)
        for end in ends.values()
        for places in range(1, -int(end.as_tuple().exponent))
    }
    missed = sorted(float(x) for x in shortened if low < x < high and x % 1)
    if not missed:
        return keywords
    others = {key: value for key, value in keywords.items() if key not in bounds}
    return others | {"anyOf": [bounds, {"enum": missed}]}


Bound = tuple[Decimal, bool]
"""A lower bound and whether it is exclusive. An upper bound is the lower one of the negatives."""


def _lower(
    schema: Mapping[str, Any], inclusive: str, exclusive: str, implied: int | None, sign: int
) -> Bound | None:
    flag = schema.get(exclusive)  # Draft 4 and OpenAPI 3.0 have a flag where others have a number.
    given = [(implied, False), (schema.get(inclusive), flag is True)]
    given += [] if isinstance(flag, bool) else [(flag, True)]
    return max(
        ((Decimal(repr(sign * x)), open) for x, open in given if x is not None), default=None
    )


def _integer_bounds(low: Bound | None, high: Bound | None) -> dict[str, Any] | None:
    def inwards(bound: Bound) -> int:
        whole = math.floor(bound[0]) + 1 if bound[1] else math.ceil(bound[0])
        whole = max(-_LARGEST_INTEGER, min(whole, 2**63))
        return int(float(whole) if float(whole) >= whole else math.nextafter(whole, math.inf))

    ends = [bound and inwards(bound) for bound in (low, high)]
    if any(end and end >= _LARGEST_NUMBER for end in ends):  # It cannot leave such a range open.
        ends = [-_LARGEST_INTEGER if end is None else end for end in ends]
    least, negated = ends
    if least is not None and negated is not None and least > -negated and abs(least) > 2**53:
        return None
    keywords = {"minimum": least, "maximum": None if negated is None else -negated}
    return {keyword: end for keyword, end in keywords.items() if end is not None}


def _number_bounds(low: Bound | None, high: Bound | None) -> dict[str, Any] | None:
    result, ends = {}, []
    for bound, sign, keywords in ((low, 1, BOUNDS[:2]), (high, -1, BOUNDS[2:])):
        if bound:
            value, exclusive = bound
            if value >= _LARGEST_NUMBER:
                return None
            end = _DIGITS.plus(max(value, Decimal(-_LARGEST_NUMBER)))
            if exclusive and end == value >= 0:  # llguidance lets 0 into (0, 0.5], and the like.
                end = _DIGITS.next_plus(end)
            result[keywords[exclusive and end == value]] = sign * float(end) + 0.0
            ends.append(end)
    return None if len(ends) == 2 and ends[0] >= -ends[1] else result
