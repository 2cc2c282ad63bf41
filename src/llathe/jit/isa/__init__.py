"""The instruction set tiers, one file for each processor family, and their detection."""

import os

from llathe.errors import RequestError
from llathe.jit import compiler
from llathe.jit.isa import arm, common, x86
from llathe.jit.isa.generic import GENERIC
from llathe.jit.target import Tier

TIERS = (*x86.TIERS, *arm.TIERS, GENERIC)
"""Best first."""


def find_tier(name: str) -> Tier:
    """The tier called `name` or `name:emulated`, whether or not this machine can run it."""
    base = name.lower().removesuffix(":emulated")
    for tier in TIERS:
        if tier.name == base:
            return tier if base == name.lower() else _emulated(tier)
    known = ", ".join(tier.name for tier in TIERS)
    raise RequestError(f"unknown instruction set {name!r}: the tiers are {known}")


def select_tier(name: str | None = None) -> tuple[Tier, str]:
    """The tier to run, and why: the one named, else LLATHE_ISA's, else this machine's best."""
    reason = "asked for" if name else "set by LLATHE_ISA"
    if name := name or os.environ.get("LLATHE_ISA"):
        return _forced(find_tier(name)), reason
    tier = best_tier()
    family = [other for other in TIERS if other.architecture == compiler.host_architecture()]
    if better := [other for other in family if TIERS.index(other) < TIERS.index(tier)]:
        lacking = ", ".join(missing_features(better[-1]))
        return tier, f"the best that runs here: {better[-1].name} needs {lacking}"
    return tier, "the best there is for this processor family"


def best_tier(below: Tier | None = None) -> Tier:
    """The first of TIERS, or of those after `below`, that this machine can run."""
    start = TIERS.index(below) + 1 if below else 0
    return next(tier for tier in TIERS[start:] if not missing_features(tier))


def plain_tier() -> Tier:
    """The host's baseline vector tier, for code that needs no extension and so no self-test."""
    chosen, _ = select_tier()
    return chosen if chosen == GENERIC else _host_vectors()


def missing_features(tier: Tier) -> list[str]:
    """What the processor, or the operating system, would have to offer for `tier` to run."""
    if tier.architecture not in (None, compiler.host_architecture()):
        return [f"the {tier.architecture} instruction set"]
    present = arm.host_features() if tier.architecture == "aarch64" else compiler.host_features()
    missing = [feature for feature in tier.features if feature not in present]
    if "amx-tile" in tier.features and not missing and not x86.tiles_permitted():
        return ["the operating system's permission to use tiles"]
    return missing


def _host_vectors() -> Tier:
    return next(tier for tier in (x86.AVX2, arm.NEON, GENERIC) if not missing_features(tier))


def _forced(tier: Tier) -> Tier:
    # AVX-512 comes with and without its extensions, and the plain name asks for what is there.
    choices = (tier, x86.AVX512_VNNI, x86.AVX512_BW) if tier == x86.AVX512 else (tier,)
    for choice in choices:
        if not (missing := missing_features(choice)):
            return choice
    raise RequestError(
        f"this machine cannot run the {tier.name} tier, as it lacks "
        f"{', '.join(missing)}; {tier.name}:emulated runs anywhere, slowly"
    )


def _emulated(tier: Tier) -> Tier:
    """`tier` emulated, but with the host's float instructions, whose results IEEE 754 fixes."""
    return tier.emulated(_host_vectors(), common.multiply_add, common.from_half, common.to_half)
