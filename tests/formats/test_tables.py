"""The numbers that llathe keeps for itself, to start without importing the gguf package."""

import gguf
import numpy as np

from llathe.formats import gguf_reader
from llathe.formats.quantize import MIXES
from llathe.formats.tensor import TYPES
from llathe.text.vocabulary import TokenType


def test_tensor_types():
    for type in TYPES:
        theirs = gguf.GGMLQuantizationType[type.name]
        assert (type.id, type.block_size, type.block_bytes) == (
            theirs,
            *gguf.GGML_QUANT_SIZES[theirs],
        )


def test_value_types():
    for name in ("BOOL", "STRING", "ARRAY"):
        assert getattr(gguf_reader, name) == gguf.GGUFValueType[name]
    for kind, code in gguf_reader.NUMBERS.items():
        assert gguf.GGUFValueType(kind).name in ("BOOL", np.dtype(code).name.upper())


def test_token_types():
    assert {x.name: x.value for x in TokenType} == {x.name: x.value for x in gguf.TokenType}


def test_file_types():
    for name, mix in MIXES.items():
        assert mix.file_type == gguf.LlamaFileType[f"MOSTLY_{name}"]
