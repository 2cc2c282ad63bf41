"""SmolLM2 on the tier that LLATHE_ISA names."""

import numpy as np
import pytest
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
