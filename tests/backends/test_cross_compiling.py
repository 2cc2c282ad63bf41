"""Kernels for other processors and systems: they link, and use the right instructions."""

import pytest
from support.assembly import SYSTEMS, inner_loops, matmul_kernel, other_kernels, undefined_symbols

from llathe.backends.cpu.kernels.packing import embed, pack
from llathe.backends.cpu.kernels.weight_types import LAYOUTS
from llathe.formats.quantize.encoders import encode
from llathe.formats.tensor import BF16, Q4_0, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0
from llathe.jit import compiler, find_tier

# For floats, BF16, codes of a few bits, and codes of a whole byte.
INSTRUCTIONS = {
    "amx": ("vfmadd.*zmm", "tdpbf16ps", "tdpbs[su]d", "tdpbssd"),
    "avx512": ("vfmadd.*zmm", "vdpbf16ps.*zmm", "vpdpbusd.*zmm", "vpdpbusd.*zmm"),
    "avx512-vnni": ("vfmadd.*zmm", "vfmadd.*zmm", "vpdpbusd.*zmm", "vpdpbusd.*zmm"),
    "avx512-bw": ("vfmadd.*zmm", "vfmadd.*zmm", "vpmaddubsw.*zmm", "vpmaddwd.*zmm"),
    "avx-vnni": ("vfmadd.*ymm", "vfmadd.*ymm", "vpdpbusd.*ymm", "vpdpbusd.*ymm"),
    "avx2": ("vfmadd.*ymm", "vfmadd.*ymm", "vpmaddubsw.*ymm", "vpmaddwd.*ymm"),
    "neon-i8mm": ("fmla", "fmla", "smmla", "smmla"),
    "neon-dotprod": ("fmla", "fmla", "sdot", "sdot"),
    "neon": ("fmla", "fmla", "smlal", "smlal"),
    "generic": ("mulps", "mulps", "pmaddwd", "pmaddwd"),
}
KINDS = {"F32": 0, "F16": 0, "BF16": 1, "Q8_0": 3, "IQ4_NL": 3, "IQ4_XS": 3}
QUICK = {
    ("amx", "windows"): "BF16 Q4_0",
    ("avx512", "macos"): "BF16",
    ("avx512-bw", "linux"): "IQ4_NL",
    ("avx-vnni", "windows"): "Q8_0",
    ("avx2", "windows"): "Q4_0",
    ("neon-i8mm", "linux"): "Q4_0",
    ("neon-dotprod", "macos"): "IQ4_NL others",
    ("neon", "linux"): "F16",
    ("generic", "windows"): "F16 others",
}


def cases(subjects):
    return [
        pytest.param(tier, system, subject, marks=() if quick else pytest.mark.exhaustive)
        for tier in INSTRUCTIONS
        for system in SYSTEMS
        for subject in subjects
        for quick in [subject in QUICK.get((tier, system), "").split()]
    ]


def check(variant, system, instruction=None):
    """Each system's object links. Instructions are chosen alike for all, and read on one."""
    tier, source = variant.tier, variant.trace()
    triple = f"{tier.architecture or 'x86_64'}-{SYSTEMS[system]}"
    assert undefined_symbols(compiler.to_object(source, tier, triple)) == []
    if instruction and (system == "linux" or (tier.name, system) in QUICK):
        assert inner_loops(compiler.to_assembly(source, tier, triple), instruction)


@pytest.mark.parametrize(("tier", "system", "type"), cases(LAYOUTS))
def test_a_weight_types_kernels(tier, system, type):
    prompt = INSTRUCTIONS[tier][KINDS.get(type, 2)]
    decoding = {"tdpbs[su]d": "vpdpbusd", "tdpbssd": "vpdpbusd", "smmla": "sdot"}.get(
        prompt, prompt
    )
    tier, layout = find_tier(tier), LAYOUTS[type]
    check(matmul_kernel(tier, type, 64), system, prompt)
    check(matmul_kernel(tier, type, 1), system, decoding)
    check(pack.specialize(tier, layout=layout), system)
    check(embed.specialize(tier, layout=layout, blocks=4, scale=1.0), system)


@pytest.mark.parametrize(("tier", "system", "_"), cases(["others"]))
def test_the_other_kernels(tier, system, _):
    for name, variant in other_kernels(find_tier(tier)).items():
        check(variant, system, INSTRUCTIONS[tier][0] if name == "attend" else None)


@pytest.mark.exhaustive
@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.parametrize("tier", ["avx2", "neon", "generic"])
def test_the_quantizers_kernels(tier, system):
    """Their frames are large enough for Windows's stack probe, which the loader supplies."""
    tier = find_tier(tier)
    for wanted in (Q4_0, Q5_0, Q8_0, Q4_K, Q5_K, Q6_K):
        source = encode.specialize(tier, given=BF16, wanted=wanted).trace()
        code = compiler.to_object(
            source, tier, f"{tier.architecture or 'x86_64'}-{SYSTEMS[system]}"
        )
        assert set(undefined_symbols(code)) <= ({"__chkstk"} if system == "windows" else set())


@pytest.mark.parametrize("system", SYSTEMS)
def test_a_call_to_the_c_library_would_be_seen(system):
    source = "define float @f(float %x) { %y = call float @llvm.exp.f32(float %x) ret float %y }"
    code = compiler.to_object(source, find_tier("avx2"), f"x86_64-{SYSTEMS[system]}")
    assert [name.lstrip("_") for name in undefined_symbols(code)] == ["expf"]
