"""Reading generated code: a model's kernels, their loops, and their objects' symbols."""

import re
import struct
from typing import NamedTuple

from support.graphs import transformer

from llathe.backends import Settings
from llathe.backends.cpu import variants
from llathe.backends.cpu.kernels.attention import attend
from llathe.backends.cpu.kernels.weight_types import LAYOUTS
from llathe.backends.cpu.launchers import Matmul, MatmulBlocking
from llathe.backends.cpu.weights import Packing
from llathe.formats.tensor import F32

# Windows gets ELF objects too, as it does when llvmlite runs there.
SYSTEMS = {"linux": "unknown-linux-gnu", "macos": "apple-darwin", "windows": "pc-windows-msvc-elf"}
_BRANCH = re.compile(r"(?:j\w+|b|b\.\w+|[ct]bn?z)\s.*?([.\w]*BB\w+)$")


def matmul_blocking(tier, layout, compute="auto"):
    return MatmulBlocking.of(tier, Packing.of(tier, layout, 4096, 4096), compute)


def matmul_kernel(tier, type_name, tokens, compute="auto"):
    plan = matmul_blocking(tier, LAYOUTS[type_name], compute)
    return Matmul(plan, "tokens", pairs=1).for_rows(tokens).variant


def model_kernels(tier, graph, **settings):
    return list(variants(graph, Settings(128, 1, **settings), tier).values())


def attention_kernel(tier):
    found = model_kernels(tier, transformer(F32, head_size=64))
    return next(variant for variant in found if variant.kernel is attend)


class Loop(NamedTuple):
    start: int
    stop: int
    lines: list[str]

    def count(self, mnemonic):
        return sum(bool(re.match(rf"(\{{vex\}}\s+)?{mnemonic}", line)) for line in self.lines)

    def holds(self, other):
        return self != other and self.start <= other.start and other.stop <= self.stop


def loops(assembly):
    """From a label to each branch back to it, the shortest first."""
    lines, labels, found = [], {}, []
    for line in (re.sub(r"(#[A-Z_#]|//|;).*", "", x).strip() for x in assembly.splitlines()):
        if line.endswith(":"):
            labels[line[:-1]] = len(lines)
        elif line and not line.startswith("."):
            lines.append(line)
            if (branch := _BRANCH.match(line)) and branch[1] in labels:
                start = labels[branch[1]]
                found.append(Loop(start, len(lines), lines[start:]))
    return sorted(found, key=lambda loop: len(loop.lines))


def inner_loops(assembly, mnemonic):
    """Those that have the instruction, and hold no other loop that has it."""
    having = [loop for loop in loops(assembly) if loop.count(mnemonic)]
    return [loop for loop in having if not any(loop.holds(other) for other in having)]


def undefined_symbols(code):
    """In a 64-bit ELF or Mach-O object."""

    def read(format, offset):
        return struct.unpack_from("<" + format, code, offset)

    def name(offset):
        return code[offset : code.index(0, offset)].decode()

    if code.startswith(b"\x7fELF"):
        (table,), (count,) = read("Q", 0x28), read("H", 0x3C)
        sections = [read("4xI16xQQI", table + 64 * index) for index in range(count)]
        _, start, size, link = next(section for section in sections if section[0] == 2)
        symbols = [read("I2xH", at) for at in range(start + 24, start + size, 24)]
        return [name(sections[link][1] + at) for at, section in symbols if not section]
    assert code.startswith(b"\xcf\xfa\xed\xfe")
    command = 32
    while read("I", command) != (2,):
        command += read("I", command + 4)[0]
    start, count, strings = read("III", command + 8)
    symbols = [read("IB", start + 16 * index) for index in range(count)]
    return [name(strings + at) for at, kind in symbols if not kind & 0x0E]
