import json

import numpy as np
import pytest

from llathe import RequestError
from llathe.engine.options import Options, only_samplers
from llathe.engine.sampling.model_defaults import model_defaults
from llathe.formats.config import sampling_keys


def keys(**values):
    return {f"general.sampling.{name}": value for name, value in values.items()}


def test_a_files_keys_become_options_and_a_bad_one_a_note():
    given = keys(temp=float(np.float32(0.6)), top_k=np.int32(20), penalty_last_n=8, top_p=7.0)
    defaults, (note,) = model_defaults(given)
    assert defaults == {"temperature": 0.6, "top_k": 20, "repeat_last_n": 8}
    assert "top_p is ignored" in note


def test_samplers_that_the_sequence_leaves_out_are_off():
    defaults, _ = model_defaults(keys(sequence="penalties;Top-K;temp", temp=0.5, top_p=0.9))
    assert defaults == {"temperature": 0.5, "top_p": 1, "min_p": 0}
    assert only_samplers(["infill"])["infill_sampler"]


def test_a_generation_config_gives_the_same_keys(tmp_path):
    path = tmp_path / "generation_config.json"
    assert sampling_keys(path) == {}
    config = {"temperature": 1, "top_k": -1, "top_p": None, "min_p": "x", "repetition_penalty": 1.1}
    path.write_text(json.dumps(config | {"do_sample": True}))
    assert sampling_keys(path) == keys(temp=1.0, top_k=-1, penalty_repeat=1.1)


def test_a_request_overrides_the_model_even_with_llathes_own_default():
    options = Options.parse({"temperature": 0.8, "top_k": None}, {"temperature": 0.1, "top_k": 7})
    assert (options.temperature, options.top_k) == (0.8, 7)


@pytest.mark.parametrize(
    "given",
    [
        {"seed": -(2**63) - 1},
        {"xtc_probability": 2},
        {"dry_allowed_length": -1},
        {"dry_sequence_breakers": ["\ud800"]},
        {"dry_sequence_breakers": list("a" * 65)},
        {"reasoning_budget": -2},
        {"token_healing": 1},
        {"healed": (1,)},
    ],
)
def test_a_bad_option_is_named(given):
    with pytest.raises(RequestError, match=next(iter(given))):
        Options.parse(given)
