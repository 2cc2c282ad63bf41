"""Estimates of each tier's inner loops by llvm-mca, for processors that are not at hand.

The peak is llvm-mca's figure for a loop of nothing but the tier's multiply, on the same core. It
assumes that every load hits the L1 cache. It has no useful model of AMX's tiles, so those are left
out. A spill is an instruction that moves a vector to or from the stack.

Its models of Neoverse cores dispatch fewer micro-operations a cycle than Arm's optimization guides
give: N1 has 3 for 8, and V2 has 6 for 16. `--dispatch` lifts that limit, and leaves the pipelines'.
"""

import argparse
import re
import shutil
import subprocess
import sys
from pathlib import Path

from llathe.backends.cpu.kernels import roofline
from llathe.backends.cpu.kernels.arithmetic.arm import TURN_COLUMNS, Sdot
from llathe.backends.cpu.kernels.arithmetic.base import TileShape
from llathe.backends.cpu.kernels.arithmetic.floats import UNROLL, Fma
from llathe.backends.cpu.kernels.arithmetic.integers import ROLLED_STEPS
from llathe.backends.cpu.kernels.layouts import GROUPS, STRETCH
from llathe.jit import find_tier

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.assembly import attention_kernel, inner_loops, loops, matmul_kernel

CORES = {
    "avx2": "znver3",
    "avx-vnni": "alderlake",
    "avx512-bw": "skylake-avx512",
    "avx512-vnni": "icelake-server",
    "avx512": "znver4",
    "neon": "cortex-a72",
    "neon-dotprod": "neoverse-n1",
    "neon-i8mm": "neoverse-v2",
}
MULTIPLIES = {
    "Fma": ("vfmadd|fmla", 1),
    "Vdpbf16ps": ("vdpbf16ps", 2),
    "Vpmaddubsw": ("vpmaddubsw", 4),
    "WrappingVpmaddubsw": ("vpmaddubsw", 4),
    "Vpmaddwd": ("vpmaddwd", 2),
    "Vnni": ("vpdpbusd", 4),
    "Smlal": (r"sm(ul|la)l2?\s+v\d+\.8h", 2),
    "Sdot": ("sdot", 4),
    "Smmla": ("smmla", 8),
}
"""Each arithmetic's instruction, and its products for each 32-bit lane."""


def turns(arithmetic, products):
    """Of the loop over a block's columns or parts."""
    layout = arithmetic.layout
    if isinstance(arithmetic, Fma):
        return layout.size // (UNROLL * products)
    return layout.size // TURN_COLUMNS if isinstance(arithmetic, Sdot) else layout.parts


def one_block(code, mnemonic, multiplies, in_a_turn):
    """The instructions that a tile runs for a block of `multiplies`, with inner loops written out.

    Its innermost loop has the first number of them in `in_a_turn` that any has.
    """
    inner = inner_loops(code, mnemonic)
    # The shortest: the lead tile may have as many multiplies, but it also unpacks.
    loop = next(x for count in in_a_turn for x in inner if x.count(mnemonic) == count)
    if loop.count(mnemonic) == multiplies:
        return loop.lines
    outer = next(x for x in loops(code) if x.holds(loop))
    more, left = divmod(multiplies - outer.count(mnemonic), loop.count(mnemonic))
    assert more > 0 and not left
    at = loop.start - outer.start
    return outer.lines[:at] + loop.lines * more + outer.lines[at:]


class Core:
    def __init__(self, program, tier, name, dispatch):
        self.tier, self.name = tier, name
        self.triple = f"{tier.architecture}-unknown-linux-gnu"
        self.command = [program, f"-mtriple={self.triple}", f"-mcpu={name}", "-iterations=30"]
        self.command.append(f"-dispatch={dispatch}")

    def cycles(self, lines):
        straight = (re.sub(r"\.LBB\w+", ".", line) for line in lines)
        report = subprocess.check_output(self.command, input="\n".join(straight), text=True)
        return int(re.search(r"Total Cycles:\s+(\d+)", report)[1]) / 30

    def peak(self, operands):
        code = roofline.multiply.specialize(self.tier, operands=operands).assembly(self.triple)
        products = roofline.chains(self.tier) * roofline.multipliers(self.tier)[operands].products
        return products * self.tier.lanes / self.cycles(loops(code)[0].lines)

    def report(self, title, lines, products, operands):
        rate, peak = products / self.cycles(lines), self.peak(operands)
        spills = sum(
            bool(re.search(r"[xyz]mm.*\(%rsp|\(%rsp.*[xyz]mm|\sq\d.*\[sp", x)) for x in lines
        )
        cells = f"{rate:.1f} | {peak:.0f} {operands} | {rate / peak:.0%} | {spills}"
        print(f"| {self.tier.name} | {self.name} | {title} | {cells} |", flush=True)

    def matmul(self, type_name, tokens):
        """One block of the widest tile, or of the only one, its scaling included."""
        variant = matmul_kernel(self.tier, type_name, tokens)
        arithmetic, code = variant.constants["arithmetic"], variant.assembly(self.triple)
        mnemonic, products = MULTIPLIES[type(arithmetic).__name__]
        mnemonic, rows = f"({mnemonic})", GROUPS * self.tier.lanes
        if tokens == 1:
            panels = 4 if arithmetic.takes_two_pairs(self.tier) else 2
            work = panels * rows * arithmetic.layout.size
            stretches = arithmetic.layout.size // STRETCH
            in_a_turn = [work // (products * self.tier.lanes * n) for n in (1, stretches)]
            lines = one_block(code, mnemonic, in_a_turn[0], in_a_turn)
        else:
            shape = variant.constants["long_tile"] or TileShape(
                1, arithmetic.widest_tile(self.tier)
            )
            work = shape.panels * rows * shape.tokens * arithmetic.layout.size
            multiplies = work // (products * self.tier.lanes)
            in_a_run = ROLLED_STEPS * shape.panels * GROUPS * shape.tokens
            in_a_turn = multiplies // turns(arithmetic, products), in_a_run
            lines = one_block(code, mnemonic, multiplies, in_a_turn)
        title = f"{type_name} {'decoding' if tokens == 1 else 'prompt'}"
        self.report(title, lines, work, arithmetic.activations.name)

    def attention(self):
        mnemonic = f"({MULTIPLIES['Fma'][0]})"
        code = attention_kernel(self.tier).assembly(self.triple)
        converting = inner_loops(code, "(vcvtph2ps|fcvtl)")
        loop = max(converting, key=lambda loop: loop.count(mnemonic))
        self.report("attention", loop.lines, loop.count(mnemonic) * self.tier.lanes, "f32")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tiers", nargs="*", default=CORES, metavar="TIER[=CORE]")
    parser.add_argument(
        "--types", nargs="+", default=["F16", "BF16", "Q4_0", "Q8_0", "Q4_K", "Q6_K"]
    )
    parser.add_argument("--tokens", type=int, nargs="+", choices=(1, 64), default=(64, 1))
    parser.add_argument("--dispatch", type=int, default=0, help="micro-operations a cycle")
    parser.add_argument("--mca", default=shutil.which("llvm-mca-22") or "llvm-mca")
    args = parser.parse_args()
    print("| tier | core | loop | MACs a cycle | peak | share | spills |\n" + "|---" * 7 + "|")
    for name, _, chosen in (word.partition("=") for word in args.tiers):
        core = Core(args.mca, find_tier(name), chosen or CORES[name], args.dispatch)
        for tokens in args.tokens:
            for type_name in args.types:
                core.matmul(type_name, tokens)
        core.attention()


if __name__ == "__main__":
    main()
