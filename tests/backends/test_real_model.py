"""SmolLM2 on the tier that LLATHE_ISA names, and on the GPU."""

import numpy as np
import pytest
from support.gpu import require_gpu
from support.graphs import DEFAULT_TIER

import llathe

pytestmark = pytest.mark.exhaustive
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "A river begins as rain on high ground. The water gathers in small streams, which join one"
    " another as they run downhill, and over thousands of years they cut a valley on their way to"
    " the sea, where the sand and mud that they carry settle in a wide, flat delta."
)


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits.astype(float), axis=-1, keepdims=True)


@pytest.mark.parametrize("quant", [None, "Q8_0", "Q4_K_M"], ids=lambda name: name or "BF16")
def test_rounded_activations_stay_close_and_chunks_change_no_bit(monkeypatch, quant):
    with llathe.load(MODEL, quant=quant) as model:
        assert model.backend == f"cpu {DEFAULT_TIER}"
        tokens = model.tokenize(TEXT)
        logits = model.logits(tokens)
        np.testing.assert_array_equal(model.logits(tokens[:1]), logits[:1])
    monkeypatch.delenv("LLATHE_ISA", raising=False)
    with llathe.load(MODEL, quant=quant, compute="f32") as model:
        want = log_softmax(model.logits(tokens))
    divergence = (np.exp(want) * (want - log_softmax(logits))).sum(-1).mean()
    print(f"{DEFAULT_TIER} {quant}: mean KL divergence {divergence:.1e}")
    assert divergence < 1e-2


@pytest.mark.parametrize("quant", ["F16", "Q8_0", "Q4_0", "Q4_K_M"])
def test_the_gpu_is_close_to_the_cpu_in_f32(quant):
    require_gpu()
    logs = []
    for settings in ({"compute": "f32"}, {"device": "gpu"}):
        with llathe.load(MODEL, quant=quant, **settings) as model:
            logs.append(log_softmax(model.logits(model.tokenize(TEXT)[:4])))
    want, got = logs
    assert (np.exp(want) * (want - got)).sum(-1).max() < 1e-3
