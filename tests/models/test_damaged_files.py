"""Whatever happens to a file, the result is a model that runs or a ModelError."""

import json
import os
import random
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from support.families import CASES, to_older_layout
from support.forward import exact_logits
from support.tiny import write_tiny_gguf
from support.tiny_folder import CONFIG, write_tiny_folder

from llathe.errors import LlatheError, ModelError
from llathe.models import open_checkpoint
from llathe.text import load_tokenizer

pytestmark = pytest.mark.filterwarnings("error")

NONSENSE = [None, True, -1, 0, 1, 3, 0.5, 1e-40, 1e300, 2**31 - 1, 10**400, float("nan")]
NONSENSE += ["", "x", "\0", [], [1], [-1, 2**64], [[]], {}, {"a": 1}]


@pytest.fixture(params=["gguf", "shard", "model.safetensors", "model.safetensors.index.json"])
def sample(request, tmp_path):
    """A model, one of its files, and how much of that file is header."""
    if request.param in ("gguf", "shard"):
        shard_tensors = 11 if request.param == "shard" else 0
        path = write_tiny_gguf(tmp_path / "x.gguf", type="Q8_0", shard_tensors=shard_tensors)
        return path, path, path.read_bytes().rindex(b".weight") + 40
    write_tiny_folder(tmp_path, shards=2 if "index" in request.param else 1)
    path = tmp_path / request.param
    return tmp_path, path, path.read_bytes().index(b"}}") + 2


def runs(open_it):
    with suppress(ModelError):
        assert len(exact_logits(open_it(), [0])) == 1
        return True
    return False


def each_spoiled(value):
    """Copies of a JSON value, each with one part replaced by nonsense."""
    yield from NONSENSE
    if isinstance(value, dict):
        yield from (value | {key: part} for key in value for part in each_spoiled(value[key]))
    elif isinstance(value, list):
        yield from ([part, *value[1:]] for part in NONSENSE)


def test_a_cut_file_is_refused(sample):
    source, path, header = sample
    size, generator = path.stat().st_size, random.Random(0)
    cuts = {*range(40), *generator.sample(range(header), 200), *generator.sample(range(size), 30)}
    for cut in sorted({size - 1, header - 1, *cuts}, reverse=True):
        os.truncate(path, cut)
        with pytest.raises(ModelError):
            open_checkpoint(source)


def test_a_corrupt_header_runs_or_is_refused(sample):
    source, path, header = sample
    original, generator, outcomes = path.read_bytes()[:header], random.Random(0), []
    assert runs(lambda: open_checkpoint(source))
    for _ in range(300):
        damaged = bytearray(original)
        for place in generator.sample(range(header), generator.choice([1, 1, 3])):
            flipped = damaged[place] ^ 1 << generator.randrange(8)
            damaged[place] = generator.choice([0, 255, ord("9"), flipped, flipped])
        with path.open("r+b") as file:
            file.write(damaged)
        outcomes.append(runs(lambda: open_checkpoint(source)))
        with suppress(LlatheError):  # Most of a GGUF header is the tokenizer's.
            tokenizer = load_tokenizer(open_checkpoint(source))
            tokenizer.decode([*range(tokenizer.size), *tokenizer.encode_prompt("the é")])
            tokenizer.encode_chat([{"role": "user", "content": "hi"}])
    assert not all(outcomes)


def test_nonsense_in_a_safetensors_entry_is_refused(tmp_path):
    path = write_tiny_folder(tmp_path) / "model.safetensors"
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header, name = json.loads(content[8:end]), "model.layers.0.self_attn.q_proj.weight"
    for entry in each_spoiled(header[name]):
        text = json.dumps(header | {name: entry}).encode()
        path.write_bytes(len(text).to_bytes(8, "little") + text + content[end:])
        assert not runs(lambda: open_checkpoint(tmp_path)), entry


@pytest.mark.parametrize("name", ["llama-3", "llama-yarn", "phi3-short", "qwen2-window", "gemma3"])
def test_nonsense_in_a_config_runs_or_is_refused(tmp_path, name):
    """The case's options on the tiny Llama's weights, which fit all but Gemma's layers."""
    path, case = write_tiny_folder(tmp_path) / "config.json", CASES[name]
    model_type = "llama" if name == "phi3-short" else case.model_type
    config = CONFIG | case.config | {"model_type": model_type}
    older = to_older_layout(json.loads(json.dumps(config)))
    outcomes = []
    for spoiled in random.Random(0).sample([*each_spoiled(config), *each_spoiled(older)], 200):
        path.write_text(json.dumps(spoiled))
        outcomes.append(runs(lambda: open_checkpoint(tmp_path)))
    assert set(outcomes) == ({False} if name == "gemma3" else {True, False})


def test_nonsense_in_ggufs_keys_runs_or_is_refused(tmp_path):
    rope = {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 2.0}
    window = {"llama.attention.sliding_window": 4, "llama.attention.sliding_window_pattern": 2}
    checkpoint = open_checkpoint(write_tiny_gguf(tmp_path / "x.gguf", metadata=rope | window))
    values = [*NONSENSE, np.int8(-1), np.uint64(2**64 - 1), np.zeros(2), np.zeros(0, bool)]
    outcomes = {
        runs(partial(replace, checkpoint, metadata=checkpoint.metadata | {key: value}))
        for key in checkpoint.metadata
        if not key.startswith("tokenizer.")
        for value in values
    }
    assert outcomes == {True, False}
