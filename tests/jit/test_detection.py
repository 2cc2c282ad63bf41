"""Which tier a processor gets, given what it and its system report."""

import pytest

from llathe.errors import RequestError
from llathe.jit import compiler, select_tier
from llathe.jit.isa import arm, x86

HASWELL = "avx2 bmi bmi2 f16c fma lzcnt movbe"
SKYLAKE = HASWELL + " avx512f avx512bw avx512cd avx512dq avx512vl"
ZEN_4 = SKYLAKE + " avx512vnni avx512bf16"
SAPPHIRE_RAPIDS = ZEN_4 + " avxvnni amx-tile amx-int8 amx-bf16"


@pytest.fixture
def pretend(monkeypatch):
    monkeypatch.delenv("LLATHE_ISA", raising=False)

    def pretend(architecture, features, tiles=True):
        monkeypatch.setattr(compiler, "host_triple", lambda: f"{architecture}-vendor-system")
        for module in (compiler, arm):
            monkeypatch.setattr(module, "host_features", lambda: frozenset(features.split()))
        monkeypatch.setattr(x86, "tiles_permitted", lambda: tiles)

    return pretend


@pytest.mark.parametrize(
    ("architecture", "features", "tier"),
    [
        ("x86_64", "", "generic"),
        ("x86_64", HASWELL, "avx2"),
        ("x86_64", HASWELL + " avxvnni", "avx-vnni"),
        ("x86_64", HASWELL + " avx512f avx512cd", "avx2"),
        ("x86_64", SKYLAKE, "avx512-bw"),
        ("x86_64", SKYLAKE + " avx512vnni", "avx512-vnni"),
        ("x86_64", ZEN_4, "avx512"),
        ("x86_64", SAPPHIRE_RAPIDS, "amx"),
        ("aarch64", "neon", "neon"),
        ("arm64", "neon lse dotprod", "neon-dotprod"),
        ("aarch64", "neon lse dotprod i8mm", "neon-i8mm"),
        ("riscv64", "", "generic"),
    ],
)
def test_each_processor_gets_its_best_tier(pretend, architecture, features, tier):
    pretend(architecture, features)
    assert select_tier()[0].name == tier


def test_tiles_need_the_systems_permission(pretend):
    pretend("x86_64", SAPPHIRE_RAPIDS, tiles=False)
    tier, reason = select_tier()
    assert tier.name == "avx512" and "amx needs the operating system's permission" in reason
    with pytest.raises(RequestError, match="permission"):
        select_tier("amx")


def test_avx512_by_name_works_without_its_extensions(pretend):
    pretend("x86_64", SKYLAKE)
    assert select_tier("avx512")[0].name == "avx512-bw"


@pytest.mark.parametrize(
    ("name", "message"),
    [("avx512", "lacks avx512f"), ("neon", "lacks the aarch64"), ("mmx", "unknown .* 'mmx'")],
)
def test_a_tier_that_cannot_run_is_refused(pretend, name, message):
    pretend("x86_64", HASWELL)
    with pytest.raises(RequestError, match=message):
        select_tier(name)


def test_any_tier_can_be_emulated(pretend, monkeypatch):
    pretend("x86_64", "")
    monkeypatch.setenv("LLATHE_ISA", "AMX:emulated")
    tier, reason = select_tier()
    assert (tier.name, tier.features, reason) == ("amx:emulated", (), "set by LLATHE_ISA")
