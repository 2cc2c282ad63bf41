"""WGSL from the templates in shaders/, and the sizes on which they and the host agree.

A template is WGSL with Jinja statements on lines that start with `#`. Loops over registers are
unrolled there, since an array that a driver fails to unroll ends up in memory. A shader names its
buffers and declares its numbers in `struct Given`, and both are bound by name.
"""

import hashlib
import math
import re
import struct
from collections.abc import Hashable, Iterable, Mapping
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any, get_args

import jinja2

from llathe.formats.tensor import CODEBOOK_TYPES, TensorType
from llathe.frozen import Frozen
from llathe.graph import Gate
from llathe.graph.experts import GATE_LIMIT, GATE_SLOPE
from llathe.graph.recurrence import UNIT_NORM_EPSILON
from llathe.jit.functions import NORMAL_TAIL

PANEL = 32
"""Rows of a matrix that are stored together: a word of each fills a cache line of 128 bytes."""
PAGE_SIZE = 128
"""Positions in a page of the KV cache, which is also the threads in a workgroup of attention."""
ROW_THREADS = 64
SUBGROUP_THREADS = (PAGE_SIZE, 256)
"""The sizes of the workgroups that use subgroups."""
ACTIVATIONS = (None, *get_args(Gate))
CODEBOOK_BYTES = 2**14
"""Room for the largest, which is IQ1's."""
SHORTLIST_ENTRIES = 256
"""In a row's list of its best tokens, with the one that counts them."""
TASK_FIELDS = (
    *("token", "position", "stop", "table", "first_row"),
    *("last_row", "first_page", "pages", "partials"),
)


class Section(IntEnum):
    """The arrays that every step uploads. A model's angles and attention's tasks follow them."""

    TOKENS = 0
    POSITIONS = 1
    PAGE_OF_TOKEN = 2
    OUTPUTS = 3
    PAGES = 4
    COPIES = 5
    """(cache, from, to). PAGE_OF_TOKEN and PAGES have one cache's entries, and then the other's."""
    SHORTLIST = 6
    TOKEN_TYPES = 7
    POOLED = 8
    ADAPTERS = 9
    SEGMENTS = 10
    FIRST_SEGMENTS = 11
    """The last five are empty unless the model reads them."""


ROW_SECTIONS = {"tokens": Section.TOKENS, "outputs": Section.OUTPUTS}
"""The section that has an entry for each of a buffer's rows."""


class Shader(Frozen):
    """A template and its constants. Sizes are not among those, so that layers share pipelines."""

    name: str
    constants: tuple[tuple[str, Hashable], ...]

    @classmethod
    def of(cls, name: str, **constants: Hashable) -> "Shader":
        return cls(name, tuple(constants.items()))

    def render(self, features: Iterable[str]) -> "Source":
        offered = {name: name in features for name in ("f16", "subgroups")}
        text = _templates().get_template(f"{self.name}.wgsl").render(offered | dict(self.constants))
        return Source(text)


class Source:
    """`buffers` says of each whether it is written. Binding 0 is `given`, and they follow it."""

    _BUFFER = re.compile(r"^var<storage, (read|read_write)> (\w+)", re.MULTILINE)

    def __init__(self, text: str) -> None:
        self.buffers = {name: access != "read" for access, name in self._BUFFER.findall(text)}
        numbers = {name: number for number, name in enumerate(self.buffers, 1)}
        self.code = "enable f16;\n" if "<f16>" in text else ""
        self.code += "@group(0) @binding(0) var<uniform> given: Given;\n"
        self.code += self._BUFFER.sub(lambda m: f"@group(0) @binding({numbers[m[2]]}) {m[0]}", text)
        fields = text.partition("struct Given {")[2].partition("}")[0]
        self._fields: list[tuple[str, str]] = re.findall(r"^ +(\w+): (\w+),", fields, re.MULTILINE)

    def pack_given(self, arguments: Mapping[str, Any]) -> bytes:
        """Fields of type Rows must come first, as they are aligned to eight bytes."""
        packed = b""
        for name, type in self._fields:
            value = arguments[name]
            if type == "Rows":
                packed += struct.pack("<II", value.start, value.stride)
            else:
                packed += struct.pack("<f" if type == "f32" else "<I", value)
        return packed + bytes(-len(packed) % 16)


def ceil_div(size: int, unit: int) -> int:
    return -(-size // unit)


def has_offsets(type: TensorType) -> bool:
    """Whether its weights are code * scale + offset, and not just code * scale."""
    return type.name in ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K")


def scale_parts(type: TensorType) -> int:
    """How many scales a run of 32 weights has."""
    return 2 if type.name in ("Q2_K", "Q3_K", "Q6_K", "IQ2_XS", "IQ2_S", "IQ1_M") else 1


def weight_vectors(type: TensorType, int8: bool, halves: bool) -> int:
    """The 16-byte vectors that a run of four rows takes in matmul's tile."""
    return 8 + scale_parts(type) * (1 + has_offsets(type)) if int8 else 16 if halves else 32


def input_vectors(int8: bool) -> int:
    """The 16-byte vectors that a run of one token takes in matmul's tile."""
    return 3 if int8 else 8


@cache
def sources_digest() -> str:
    """A hash of all the templates."""
    files = sorted(Path(__file__).with_name("shaders").glob("*.wgsl"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


@cache
def _templates() -> jinja2.Environment:
    """They see this module's constants and its functions of sizes."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "shaders"),
        line_statement_prefix="#",
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.globals |= {name: value for name, value in globals().items() if name.isupper()}
    templates.globals |= {"CODEBOOK_TYPES": CODEBOOK_TYPES, "NORMAL_TAIL": NORMAL_TAIL}
    templates.globals |= {"GATE_LIMIT": GATE_LIMIT, "GATE_SLOPE": GATE_SLOPE}
    templates.globals["UNIT_NORM_EPSILON"] = UNIT_NORM_EPSILON
    shared = (Section, ceil_div, math.gcd, has_offsets, scale_parts, weight_vectors, input_vectors)
    templates.globals |= {each.__name__: each for each in shared}
    return templates
