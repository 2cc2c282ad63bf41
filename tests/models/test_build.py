import numpy as np
import pytest
from support.forward import exact_logits
from support.tiny import TOKENS, write_tiny_gguf
from support.tiny_folder import write_tiny_folder

from llathe.errors import ModelError, RequestError
from llathe.graph import Embed
from llathe.models import build, open_checkpoint

FREQUENCIES = 10000 ** -(np.arange(8) / 8)


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.fixture
def tiny(tmp_path):
    return lambda **options: open_checkpoint(write_tiny_gguf(tmp_path / "tiny.gguf", **options))


def frequencies(architecture):
    (rotary,) = {node.rotary for node in architecture.graph.attentions}
    return rotary.frequencies


def test_a_folder_and_a_gguf_of_one_model_agree(tiny, tmp_path):
    folder, tokens = open_checkpoint(write_tiny_folder(tmp_path / "folder")), list(range(20))
    np.testing.assert_allclose(
        exact_logits(folder, tokens), exact_logits(tiny(), tokens), atol=1e-6
    )


@pytest.mark.parametrize("tied", [True, False])
def test_tied_embeddings_are_one_tensor(tiny, tied):
    graph = build(tiny(tied=tied)).graph
    (table,) = (node.table for node in graph.nodes if isinstance(node, Embed))
    assert (graph.logits.weight is table) == tied


def test_the_head_size_need_not_be_width_over_heads(tiny):
    attention = build(tiny(head_size=24)).graph.attentions[0]
    assert (attention.head_size, attention.heads, attention.scale) == (24, 4, 24**-0.5)


def test_rows_past_the_vocabulary_are_kept(tiny):
    assert build(tiny(padding=5)).graph.logits.width == len(TOKENS) + 5


def test_stored_rope_factors_are_applied(tiny):
    factors = np.arange(1, 9, dtype=np.float32)
    architecture = build(tiny(tensors={"rope_freqs.weight": factors}))
    np.testing.assert_allclose(frequencies(architecture), FREQUENCIES / factors)
    assert architecture.notes == ()


@pytest.mark.parametrize(
    ("keys", "factor"),
    [
        ({"scale_linear": 4.0}, 4),
        ({"scaling.factor": 4.0}, 4),
        ({"scaling.factor": 0.0}, 1),
        ({"scaling.type": "none", "scaling.factor": 4.0}, 1),
    ],
)
def test_older_spellings_of_linear_scaling(tiny, keys, factor):
    architecture = build(tiny(metadata={f"llama.rope.{k}": v for k, v in keys.items()}))
    np.testing.assert_allclose(frequencies(architecture), FREQUENCIES / factor)


@pytest.mark.parametrize(
    ("context", "name", "factor"), [(512, "short", 2), (513, "long", 8), (None, "long", 8)]
)
def test_longrope_chooses_its_factors_by_the_context_and_says_so(tiny, context, name, factor):
    tensors = {"rope_factors_short.weight": 2 * ones(8), "rope_factors_long.weight": 8 * ones(8)}
    metadata = {"llama.rope.scaling.original_context_length": 512}
    architecture = build(tiny(tensors=tensors, metadata=metadata), context)
    np.testing.assert_allclose(frequencies(architecture), FREQUENCIES / factor)
    (note,) = architecture.notes
    assert f"uses its {name} factors" in note


def test_unused_tensors_are_named(tiny):
    notes = build(tiny(tensors={"blk.0.novel.weight": ones(3)})).notes
    assert notes == ("unused tensors: blk.0.novel.weight",)


def test_the_context_is_the_models_own_unless_given(tiny):
    checkpoint = tiny(context=100)
    assert [build(checkpoint, context).context for context in (None, 7, 200)] == [100, 7, 200]
    assert build(checkpoint, 200).notes == ("a context of 200 is past the model's own 100",)


@pytest.mark.parametrize("context", [0, -1, 2**31, 1.5, "8", True])
def test_a_nonsensical_context_is_refused(tiny, context):
    with pytest.raises(RequestError, match="context must be"):
        build(tiny(), context)


def test_learned_positions_bound_the_context(tiny):
    keys = {"block_count": 2, "context_length": 9, "embedding_length": 64}
    metadata = {f"gpt2.{k}": v for k, v in (keys | {"attention.head_count": 4}).items()}
    metadata["general.architecture"] = "gpt2"
    with pytest.raises(RequestError, match="context is 10, but this model has 9 positions"):
        build(tiny(metadata=metadata, tensors={"position_embd.weight": ones(9, 64)}), 10)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("general.architecture", "mamba", "'mamba' is not supported; these are: .*llama"),
        ("llama.block_count", None, "lacks llama.block_count"),
        ("llama.block_count", 2**31 - 1, "lacks tensor blk.2.attn_norm.weight"),
        ("llama.attention.head_count", 0, "head_count must be a whole number"),
        ("llama.attention.head_count", [4, 4, 4], "head_count must be a list of 2 int"),
        ("llama.attention.head_count_kv", 4, r"attn_k.weight has shape \[32, 64\].*\[64, 64\]"),
        ("llama.attention.value_length", 8, "value_length must be 16"),
        ("llama.attention.layer_norm_rms_epsilon", -1.0, "epsilon must be a number"),
        ("llama.attention.sliding_window_pattern", [True], "a list of 2 bool"),
        ("llama.attention.causal", False, "is an encoder"),
        ("llama.expert_count", 8, "lacks llama.expert_used_count"),
        ("llama.rope.dimension_count", 18, "from 2 to 16"),
        ("llama.rope.dimension_count", 7, "must be even"),
        ("llama.rope.freq_base", float("inf"), "freq_base must be a number"),
        ("llama.rope.scaling.type", "novel", "must be none or linear"),
    ],
)
def test_a_wrong_hyperparameter_is_named(tiny, key, value, message):
    with pytest.raises(ModelError, match=message):
        build(tiny(metadata={key: value}))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("blk.1.ffn_up.weight", None),
        ("blk.0.attn_norm.weight", ones(32)),
        ("blk.0.attn_q.bias", ones(63)),
        ("blk.0.ffn_down.weight", ones(64, 95)),
        ("blk.0.ffn_gate.bias", ones(96)),
        ("output.weight", ones(len(TOKENS) + 1, 64)),
        ("rope_freqs.weight", 0 * ones(8)),
    ],
)
def test_a_wrong_tensor_is_named(tiny, name, values):
    with pytest.raises(ModelError, match=f"tensor {name}"):
        build(tiny(tensors={name: values}))
