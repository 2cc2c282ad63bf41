"""Kernels for other processors and systems: they link, and use the right instructions."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from support.assembly import (
    SYSTEMS,
    attention_kernel,
    inner_loops,
    matmul_blocking,
    matmul_kernel,
    model_kernels,
    undefined_symbols,
)
from support.graphs import (
    random_experts,
    random_filter,
    random_scan,
    random_tensor,
    rotary,
    transformer,
)

from llathe.backends.cpu.kernels import (
    attention,
    bidirectional,
    low_rank,
    recurrence,
    roofline,
    routing,
    rows,
    worker,
)
from llathe.backends.cpu.kernels.blockwise import blockwise
from llathe.backends.cpu.kernels.codebook_layout import CodebookLayout
from llathe.backends.cpu.kernels.packing import embed, pack
from llathe.backends.cpu.kernels.weight_types import LAYOUTS
from llathe.backends.cpu.launchers import Matmul
from llathe.backends.cpu.self_test import portable_tier
from llathe.backends.cpu.tiers import EVERY_KIND
from llathe.backends.program import KV_BYTES_PER_VALUE
from llathe.formats.adapted import Update, adapted
from llathe.formats.quantize.encoders import encode
from llathe.formats.tensor import BF16, F32, MXFP4, Q4_0, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0
from llathe.graph import (
    Attention,
    BidirectionalAttention,
    Concatenate,
    Convolution,
    Embed,
    GatedDeltaNet,
    GatedLinear,
    Graph,
    Linear,
    Mamba2,
    Norm,
    Pool,
    Router,
    ScaleByPosition,
    Slice,
    SoftCap,
)
from llathe.jit import Kernel, add_byte_tiles, compiler, find_tier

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
    ("neon-dotprod", "macos"): "IQ4_NL q8_0",
    ("neon", "linux"): "F16",
    ("generic", "windows"): "F16 others f16",
}


def cases(subjects):
    return [
        pytest.param(tier, system, subject, marks=() if quick else pytest.mark.exhaustive)
        for tier in INSTRUCTIONS
        for system in SYSTEMS
        for subject in subjects
        for quick in [subject in QUICK.get((tier, system), "").split()]
    ]


def check(variant, system, instruction=None, *, large_frame=False):
    """Each system's object links. Instructions are chosen alike for all, and read on one.

    On Windows a frame of over 4 KiB calls the stack probe, which the loader supplies.
    """
    tier, source = variant.tier, variant.trace()
    triple = f"{tier.architecture or 'x86_64'}-{SYSTEMS[system]}"
    supplied = {"__chkstk"} if large_frame and system == "windows" else set()
    assert set(undefined_symbols(compiler.to_object(source, tier, triple))) <= supplied
    if instruction and (system == "linux" or (tier.name, system) in QUICK):
        assert inner_loops(compiler.to_assembly(source, tier, triple), instruction)


@pytest.mark.parametrize(("tier", "system", "type"), cases(LAYOUTS))
def test_a_weight_types_kernels(tier, system, type):
    prompt = INSTRUCTIONS[tier][KINDS.get(type, 2)]
    decoding = {"tdpbs[su]d": "vpdpbusd", "tdpbssd": "vpdpbusd", "smmla": "sdot"}.get(
        prompt, prompt
    )
    tier, layout = find_tier(tier), LAYOUTS[type]
    decodes_to_stack = issubclass(layout, CodebookLayout)
    check(matmul_kernel(tier, type, 64), system, prompt, large_frame=decodes_to_stack)
    one_token = matmul_kernel(tier, type, 1)
    # Four streams keep their parts' scales on the stack, and sixteen parts' are 4 KiB.
    four_streams = one_token.constants["arithmetic"].takes_two_pairs(tier)
    many_scales = four_streams and getattr(layout, "parts", 1) == 16
    check(one_token, system, decoding, large_frame=decodes_to_stack or many_scales)
    check(matmul_blocking(tier, layout).preparer(4096), system)
    check(pack.specialize(tier, layout=layout), system)
    lookup = embed.specialize(tier, layout=layout, blocks=4, scale=1.0)
    check(lookup, system, large_frame=decodes_to_stack)


@pytest.mark.parametrize(("tier", "system", "type"), cases([x.type for x in EVERY_KIND]))
def test_the_self_tests_unoptimized_kernels(tier, system, type):
    tier = replace(portable_tier(find_tier(tier)), architecture=find_tier(tier).architecture)
    check(matmul_kernel(tier, type, 1), system, large_frame=True)
    check(worker.serve.specialize(tier), system)


@pytest.mark.parametrize(("tier", "system", "kv"), cases(KV_BYTES_PER_VALUE))
def test_a_cache_types_kernels(tier, system, kv):
    for variant in model_kernels(find_tier(tier), transformer(F32, head_size=64), kv=kv):
        if "heads" in variant.constants:
            check(
                variant,
                system,
                INSTRUCTIONS[tier][0] if variant.kernel is attention.attend else None,
            )


def every_operator():
    """With each way in which they fuse, and each in which they cannot."""
    rng, ones = np.random.default_rng(0), np.ones(64, np.float32)
    a, b, other = (random_tensor(rng, type, 64, 64) for type in (F32, F32, BF16))
    x = Embed(a)
    x += GatedLinear(Norm(x, ones, 1e-5), a, b, "silu")
    x = GatedLinear(Norm(x, ones, 1e-5, ones, centered=True), a, other, "gelu")
    x = random_experts(rng, x, Slice(x, 0, 4), Router(2), [F32, BF16, F32], 64)
    wide = Linear(x, random_tensor(rng, F32, 1024, 64))
    x = random_experts(
        rng, x, Linear(wide, random_tensor(rng, F32, 4, 1024)), Router(2), [F32] * 3, 64
    )
    x = Convolution(ScaleByPosition(x, ones, 4), random_filter(rng, 64))
    sizes = {"heads": 2, "groups": 1, "key_size": 8, "value_size": 16}
    scans = (
        random_scan(rng, partial(Slice, x, 0), kind, **sizes) for kind in (GatedDeltaNet, Mamba2)
    )
    x = Norm(Concatenate(*scans), ones[:16], 1e-5)
    return Graph.of(
        SoftCap(Attention(Norm(x, ones[:16], 1e-5), x, x, 16, 1.0, soft_cap=50.0), 30.0)
    )


def adapted_encoder():
    weight, ones = random_tensor(np.random.default_rng(0), F32, 64, 64), np.ones((4, 64), "f4")
    x = Linear(Embed(weight), adapted(weight, Update(0, "weight", ones, ones.T, 1.0)))
    return Graph.of(Pool(BidirectionalAttention(x, x, x, 16, 1.0, rotary(8)), "mean"))


@pytest.mark.parametrize(("tier", "system", "_"), cases(["others"]))
def test_the_other_kernels(tier, system, _):
    tier = find_tier(tier)
    found = [*model_kernels(tier, every_operator()), worker.shut_down.specialize(tier)]
    found += [*model_kernels(tier, adapted_encoder()), roofline.read.specialize(tier)]
    found += [roofline.multiply.specialize(tier, operands=x) for x in roofline.multipliers(tier)]
    if tier.has(add_byte_tiles):
        found += [roofline.multiply_tiles.specialize(tier, operands=x) for x in ("int8", "bf16")]
    for variant in found:
        check(variant, system)
    modules = (attention, bidirectional, low_rank, recurrence, roofline, routing, rows, worker)
    defined = {x for module in modules for x in vars(module).values() if isinstance(x, Kernel)}
    assert defined - {variant.kernel for variant in found} <= {roofline.multiply_tiles}


@pytest.mark.parametrize(("tier", "system", "compute"), cases(["int8", "f32"]))
def test_matmul_nbits_kernels(tier, system, compute):
    for layout in (
        blockwise(4, 16, 0),
        blockwise(4, 32, 2),
        blockwise(8, 64, 0),
        blockwise(8, 256, 4),
    ):
        plan = matmul_blocking(find_tier(tier), layout, compute)
        check(plan.preparer(4096), system)
        for tokens in (1, 64):
            variant = Matmul(plan, "tokens", pairs=1).for_rows(tokens).variant
            check(variant, system, large_frame=layout.size == 256)


@pytest.mark.exhaustive
@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.parametrize("tier", ["avx2", "neon", "generic"])
def test_the_quantizers_kernels(tier, system):
    for wanted in (Q4_0, Q5_0, Q8_0, Q4_K, Q5_K, Q6_K, MXFP4):
        variant = encode.specialize(find_tier(tier), given=BF16, wanted=wanted)
        check(variant, system, large_frame=True)


@pytest.mark.parametrize("system", SYSTEMS)
def test_spilled_vectors_are_aligned(system):
    kernels = matmul_kernel(find_tier("avx2"), "Q4_0", 1), attention_kernel(find_tier("avx2"))
    kernels += (matmul_kernel(find_tier("avx512"), "Q6_K", 1),)
    assembly = "".join(variant.assembly(f"x86_64-{SYSTEMS[system]}") for variant in kernels)
    stores = re.findall(r"vmov(?:dq)?([au])\w*\s+%[yz]mm\d+, -?\d*\(%rsp\)", assembly)
    assert set(stores) == {"a"}


@pytest.mark.parametrize("type", ["Q4_0", "Q8_0"])
def test_four_streams_of_weights_stay_in_registers(type):
    assembly = matmul_kernel(find_tier("avx2"), type, 1).assembly("x86_64-unknown-linux-gnu")
    widest = max(inner_loops(assembly, "vpmaddwd"), key=lambda loop: loop.count("vpmaddwd"))
    assert widest.count("vcvtdq2ps") == 8
    assert widest.count(r"vmov.*\(%rsp\)") <= 4


@pytest.mark.parametrize("system", SYSTEMS)
def test_a_call_to_the_c_library_would_be_seen(system):
    source = "define float @f(float %x) { %y = call float @llvm.exp.f32(float %x) ret float %y }"
    code = compiler.to_object(source, find_tier("avx2"), f"x86_64-{SYSTEMS[system]}")
    assert [name.lstrip("_") for name in undefined_symbols(code)] == ["expf"]
