"""Gemma 4 and LFM2 in the layouts that transformers does not save, and damaged ones."""

import json
from dataclasses import replace

import numpy as np
import pytest
from support.forward import exact_logits
from support.tiny_folder import write_tiny_folder

from llathe.backends import Settings, open_backend
from llathe.errors import ModelError
from llathe.formats.tensor import Tensor
from llathe.graph import Batch, Linear, Span
from llathe.models import build, open_checkpoint
from llathe.plan import plan

WIDTH, HIDDEN, VOCABULARY, PER_LAYER = 16, 24, 40, 4
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=12).tolist()
SIZES = {"hidden_size": WIDTH, "vocab_size": VOCABULARY, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "intermediate_size": HIDDEN}

SLIDING, GLOBAL = "sliding_attention", "full_attention"
GEMMA4 = SIZES | {"model_type": "gemma4_text", "num_hidden_layers": 4, "sliding_window": 3}
GEMMA4 |= {"layer_types": [SLIDING, GLOBAL] * 2, "num_kv_shared_layers": 2, "head_dim": 4}
GEMMA4 |= {"global_head_dim": 8, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
GEMMA4 |= {"hidden_size_per_layer_input": PER_LAYER, "use_bidirectional_attention": "vision"}
GEMMA4 |= {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2}
GEMMA4 |= {"moe_intermediate_size": 8}
GLOBAL_HEADS = {"head_dim": 8, "num_key_value_heads": 1}

LFM2 = SIZES | {"model_type": "lfm2_moe", "num_hidden_layers": 2, "full_attn_idxs": [1]}
LFM2 |= {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
LFM2 |= {"num_dense_layers": 1, "conv_L_cache": 3}
CONFIGS = {"gemma4": GEMMA4, "lfm2moe": LFM2}


def gemma4_shapes():
    """As published: the layers that share a cache have unused keys and values."""
    shapes = {
        "embed_tokens.weight": (VOCABULARY, WIDTH),
        "embed_tokens_per_layer.weight": (VOCABULARY, 4 * PER_LAYER),
        "per_layer_model_projection.weight": (4 * PER_LAYER, WIDTH),
        "per_layer_projection_norm.weight": (PER_LAYER,),
        "norm.weight": (WIDTH,),
    }
    norms = ["input_layernorm", "post_attention_layernorm", "post_per_layer_input_norm"]
    norms += [f"pre_feedforward_layernorm{n}" for n in ("", "_2")]
    norms += [f"post_feedforward_layernorm{n}" for n in ("", "_1", "_2")]
    for layer, size in enumerate([4, 8, 4, 8]):
        modules = dict.fromkeys(norms, (WIDTH,)) | {
            "self_attn.q_proj": (4 * size, WIDTH),
            **{f"self_attn.{x}_proj": (8, WIDTH) for x in ("k" if layer % 2 else "kv")},
            **{f"self_attn.{x}_norm": (size,) for x in "qk"},
            "self_attn.o_proj": (WIDTH, 4 * size),
            **{f"mlp.{x}_proj": (HIDDEN, WIDTH) for x in ("gate", "up")},
            "mlp.down_proj": (WIDTH, HIDDEN),
            "per_layer_input_gate": (PER_LAYER, WIDTH),
            "per_layer_projection": (WIDTH, PER_LAYER),
            "router.proj": (3, WIDTH),
        }
        block = {f"{name}.weight": shape for name, shape in modules.items()}
        block |= {"layer_scalar": (1,), "router.scale": (WIDTH,), "router.per_expert_scale": (3,)}
        block |= {"experts.gate_up_proj": (3, 16, WIDTH), "experts.down_proj": (3, WIDTH, 8)}
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in block.items()}
    return shapes


def lfm2_shapes():
    modules = {
        **{f"{n}.{x}_norm": (WIDTH,) for n in (0, 1) for x in ("operator", "ffn")},
        "0.conv.in_proj": (3 * WIDTH, WIDTH),
        "0.conv.conv": (WIDTH, 1, 3),
        "0.conv.out_proj": (WIDTH, WIDTH),
        **{f"0.feed_forward.w{n}": (HIDDEN, WIDTH) for n in (1, 3)},
        "0.feed_forward.w2": (WIDTH, HIDDEN),
        **{f"1.self_attn.{x}_proj": (WIDTH, WIDTH) for x in ("q", "out")},
        **{f"1.self_attn.{x}_proj": (8, WIDTH) for x in "kv"},
        **{f"1.self_attn.{x}_layernorm": (4,) for x in "qk"},
        "1.feed_forward.gate": (3, WIDTH),
        **{f"1.feed_forward.experts.{e}.w{n}": (8, WIDTH) for e in range(3) for n in (1, 3)},
        **{f"1.feed_forward.experts.{e}.w2": (WIDTH, 8) for e in range(3)},
    }
    return {f"layers.{name}.weight": shape for name, shape in modules.items()} | {
        "layers.1.feed_forward.expert_bias": (3,),
        "embed_tokens.weight": (VOCABULARY, WIDTH),
        "embedding_norm.weight": (WIDTH,),
    }


@pytest.fixture
def opened(tmp_path):
    """Opens a family's tiny folder, with these changes to its config."""

    def open_folder(family, **changes):
        if not (folder := tmp_path / family).exists():
            random = np.random.default_rng(0)
            weights = {
                f"model.{name}": (len(shape) == 1) + random.standard_normal(shape, np.float32) / 4
                for name, shape in (gemma4_shapes if family == "gemma4" else lfm2_shapes)().items()
            }
            write_tiny_folder(folder, weights=weights)
        (folder / "config.json").write_text(json.dumps(CONFIGS[family] | changes))
        return open_checkpoint(folder)

    return open_folder


def with_tensors(checkpoint, changes):
    """None removes a tensor."""
    tensors = {name: x for name, x in checkpoint.tensors.items() if name not in changes}
    tensors |= {name: Tensor.from_floats(name, x) for name, x in changes.items() if x is not None}
    return replace(checkpoint, tensors=tensors)


def test_both_ways_of_giving_the_global_heads_are_one_model(opened):
    expected = exact_logits(opened("gemma4"), TOKENS)
    older = dict.fromkeys(("global_head_dim", "num_global_key_value_heads"))
    newer = opened("gemma4", **older, per_layer_config=dict.fromkeys(("01", "03"), GLOBAL_HEADS))
    np.testing.assert_array_equal(exact_logits(newer, TOKENS), expected)


def test_the_keys_of_layers_that_share_a_cache_are_ignored_without_a_note(opened):
    architecture = build(opened("gemma4"))
    assert architecture.notes == ()
    assert "blk.1.attn_k.weight" in architecture.tensors
    assert "blk.2.attn_k.weight" not in architecture.tensors


def test_fused_queries_keys_and_values(opened):
    checkpoint, changes = opened("gemma4"), {}
    for layer in (0, 2):
        names = [f"blk.{layer}.attn_{x}.weight" for x in "qkv"]
        fused = np.concatenate([checkpoint.tensors[name].floats() for name in names])
        changes |= dict.fromkeys(names) | {f"blk.{layer}.attn_qkv.weight": fused}
    logits = exact_logits(with_tensors(checkpoint, changes), TOKENS)
    np.testing.assert_array_equal(logits, exact_logits(checkpoint, TOKENS))


def test_a_prompt_skips_what_follows_the_last_layer_that_fills_a_cache(opened):
    graph = build(opened("gemma4")).graph
    stages = [stage for stage in plan(graph) if isinstance(stage.node, Linear)]
    names = {stage.node.weight.name for stage in stages if stage.out.rows == "tokens"}
    assert {name for name in names if not name.startswith("blk.0.")} == {
        "blk.1.attn_q.weight",
        "blk.1.attn_k.weight",
        f"per_layer_model_proj.weight[0:{PER_LAYER}]",
    }
    backend = open_backend("reference", 1)
    pages = -(-len(TOKENS) // backend.page_size)
    with backend.compile(graph, Settings(64, pages, len(TOKENS), "f32", "f32")) as program:
        program.run(Batch.of([Span(TOKENS[:7], 0, range(pages), 0)]))
        logits = program.run(Batch.of([Span(TOKENS[7:], 7, range(pages), 2)]))
    np.testing.assert_allclose(logits, exact_logits(opened("gemma4"), TOKENS)[-2:], atol=1e-4)


@pytest.mark.parametrize("family", CONFIGS)
def test_a_missing_or_misshapen_tensor_is_refused_by_name(opened, family):
    checkpoint = opened(family)
    for name in build(checkpoint).tensors:
        *rows, columns = checkpoint.tensors[name].shape
        wider = np.ones((*rows, columns + 1), np.float32)
        # As in llama.cpp, a layer's scale may be left out.
        for values in [wider] if "layer_output_scale" in name else [wider, None]:
            with pytest.raises(ModelError, match=f"tensor {name}"):
                build(with_tensors(checkpoint, {name: values}))


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("gemma4", "blk.2.layer_output_scale.weight"),
        ("gemma4", "blk.0.ffn_gate_inp.scale"),
        ("gemma4", "blk.3.ffn_down_exps.scale"),
        ("lfm2moe", "blk.0.shortconv.conv.weight"),
    ],
)
def test_nan_in_a_scale_or_a_convolution_is_refused_by_name(opened, family, name):
    checkpoint = opened(family)
    damaged = np.full(checkpoint.tensors[name].shape, np.nan)
    with pytest.raises(ModelError, match=f"damaged: tensor {name} holds NaN"):
        build(with_tensors(checkpoint, {name: damaged}))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gemma4", {"num_kv_shared_layers": 3}, "leave a cache for each kind of layer"),
        ("gemma4", {"num_kv_shared_layers": 4}, "num_kv_shared_layers must be .* 0 to 3"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "attention must be vision"),
        ("gemma4", {"per_layer_config": {"3": GLOBAL_HEADS}}, "for all global layers"),
        ("gemma4", {"per_layer_config": {"0": GLOBAL_HEADS}}, "for all global layers"),
        ("lfm2moe", {"layer_types": ["conv", SLIDING]}, "a list of conv and full_attention"),
        ("lfm2moe", {"use_expert_bias": False}, "use_expert_bias must be true"),
    ],
)
def test_an_unsupported_config_is_refused(opened, family, changes, message):
    with pytest.raises(ModelError, match=message):
        build(opened(family, **changes))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("family", CONFIGS)
def test_nonsense_in_a_config_or_in_ggufs_keys_builds_or_is_refused(opened, family):
    def builds(open_it, *arguments, **changes):
        try:
            return bool(build(open_it(*arguments, **changes)))
        except ModelError:
            return False

    checkpoint, outcomes = opened(family), set()
    for value in (0, 2**31 - 1, "x", [], [-1, 0, 1, 2], {"1": 1}):
        outcomes |= {builds(opened, family, **{key: value}) for key in CONFIGS[family]}
        for key in checkpoint.metadata:
            metadata = checkpoint.metadata | {key: value}
            outcomes.add(builds(replace, checkpoint, metadata=metadata))
    assert outcomes == {True, False}
