"""SmolLM2 on every tier, natively where this machine can and else under emulation."""

import numpy as np
import pytest
from support.graphs import EVERY_TIER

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


@pytest.fixture(scope="module", params=[None, "Q8_0", "Q4_0", "Q4_K_M"], ids=str)
def exact(request):
    """The type, of which None leaves the weights in BF16, with the tokens and their answers."""
    with llathe.load(MODEL, quant=request.param, compute="f32") as model:
        tokens = model.tokenize(TEXT)
        return request.param, tokens, log_softmax(model.logits(tokens))


@pytest.mark.parametrize("tier", EVERY_TIER)
def test_rounded_activations_stay_close_and_chunks_change_no_bit(monkeypatch, exact, tier):
    quant, tokens, want = exact
    monkeypatch.setenv("LLATHE_ISA", tier)
    with llathe.load(MODEL, quant=quant) as model:
        assert model.backend == f"cpu {tier}"
        logits = model.logits(tokens)
        np.testing.assert_array_equal(model.logits(tokens[:1]), logits[:1])
    divergence = (np.exp(want) * (want - log_softmax(logits))).sum(-1).mean()
    print(f"{tier} {quant}: mean KL divergence {divergence:.1e}")
    assert divergence < 1e-2
