"""A model's own prediction head, against its formula in plain NumPy."""

from random import Random

import numpy as np
import pytest
from support.drafts import always_draft
from support.tiny_folder import NAMES, write_tiny_folder
from support.tiny_hybrid import write_tiny_qwen35

import llathe
from llathe.formats.checkpoint import PREDICTION_HEAD_NOTE
from llathe.models import build, open_checkpoint

EXACT = {"compute": "f32", "kv": "f32"}
OPTIONS = {"max_tokens": 24, "seed": 1, "logprobs": True, "logit_bias": {1: 9, 2: 8, 3: 7}}
PROMPT = Random(0).choices(range(256), k=150)
DECLARED = {"qwen35.block_count": 3, "qwen35.nextn_predict_layers": 1}


def head_weights():
    shapes = {"nextn.eh_proj": (64, 128), "attn_q": (128, 64), "attn_output": (64, 64)}
    shapes |= {"attn_k": (32, 64), "attn_v": (32, 64), "attn_q_norm": (16,), "attn_k_norm": (16,)}
    shapes |= {"ffn_gate": (96, 64), "ffn_up": (96, 64), "ffn_down": (64, 96)}
    norms = "nextn.enorm nextn.hnorm nextn.shared_head_norm attn_norm post_attention_norm"
    shapes |= dict.fromkeys(norms.split(), (64,))
    random = np.random.default_rng(5)
    noise = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return {n: x * x.shape[1] ** -0.5 if x.ndim == 2 else 1 + x / 4 for n, x in noise.items()}


HEAD = head_weights()
TENSORS = {f"blk.2.{name}.weight": values for name, values in HEAD.items()}


def head_hidden(embeddings, hidden):
    """The normed result [n, width] for each token's embedding and the hidden row before it."""

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * HEAD[name]

    def rotate(x):
        angles = np.arange(len(x))[:, None, None] * 10000 ** (-np.arange(4) / 4)
        pairs = (x[..., :4] + 1j * x[..., 4:8]) * np.exp(1j * angles)
        return np.concatenate([pairs.real, pairs.imag, x[..., 8:]], -1)

    n = len(hidden)
    x = np.hstack([norm(embeddings, "nextn.enorm"), norm(hidden, "nextn.hnorm")])
    x = x @ HEAD["nextn.eh_proj"].T
    q, k, v = (norm(x, "attn_norm") @ HEAD[f"attn_{part}"].T for part in "qkv")
    q, gate = np.split(q.reshape(n, 4, 32), 2, -1)
    k, v = (y.reshape(n, 2, 16).repeat(2, 1) for y in (k, v))
    q, k = rotate(norm(q, "attn_q_norm")), rotate(norm(k, "attn_k_norm"))
    weights = np.tril(np.exp(np.einsum("ihd,jhd->hij", q, k) / 4))
    y = np.einsum("hij,jhd->ihd", weights / weights.sum(-1, keepdims=True), v)
    x = x + (y / (1 + np.exp(-gate))).reshape(n, 64) @ HEAD["attn_output"].T
    gate, up = (norm(x, "post_attention_norm") @ HEAD[f"ffn_{part}"].T for part in ("gate", "up"))
    x = x + (gate / (1 + np.exp(-gate)) * up) @ HEAD["ffn_down"].T
    return norm(x, "nextn.shared_head_norm")


@pytest.fixture
def write(tmp_path):
    def write(name, metadata=DECLARED, tensors=TENSORS):
        path = tmp_path / f"{name}.gguf"
        return write_tiny_qwen35(path, layers=2, metadata=metadata, tensors=tensors)

    return write


def only_the_head(write, trunk, metadata=DECLARED):
    layers = {name: None for name in open_checkpoint(trunk).tensors if name.startswith("blk.")}
    return write("mtp-tiny", metadata, layers | TENSORS)


@pytest.mark.parametrize("apart", [False, True])
def test_the_head_follows_its_formula_and_changes_nothing(write, monkeypatch, apart):
    seen, trunk = always_draft(monkeypatch), write("trunk", None, None)
    source, draft = (trunk, only_the_head(write, trunk)) if apart else (write("both"), None)
    weights = open_checkpoint(trunk).tensors
    table, output = (weights[f"{name}.weight"].floats() for name in ("token_embd", "output"))
    with llathe.load(source, draft=draft, **EXACT) as model, llathe.load(trunk, **EXACT) as plain:
        assert model.notes == ()
        done = model.generate_many([PROMPT, [7, 8]], **OPTIONS)
        expected = plain.generate_many([PROMPT, [7, 8]], **OPTIONS, speculate=False)
        assert [x.logprobs for x in done] == [x.logprobs for x in expected]
        assert all(0 < x.accepted_tokens < x.guessed_tokens for x in done)

        assert any(guesses for _, guesses, _ in seen[::3])
        for known, guesses, logits in seen[::3]:
            # The output matrix has full rank, so the trunk's logits give away its hidden rows.
            hidden = np.linalg.pinv(output.astype(float)) @ plain.logits(known[:-1]).T
            hidden, embeddings = hidden.T, table[known[1:] + guesses]
            for _ in range(1 + len(guesses)):
                own = head_hidden(embeddings[: len(hidden)], hidden)[-1]
                hidden = np.vstack([hidden, own])
            np.testing.assert_allclose(logits, output @ own, atol=1e-4)


@pytest.mark.parametrize("speculate_first", [True, False])
def test_it_drafts_after_a_cached_prefix_whether_or_not_it_saw_that(
    write, monkeypatch, speculate_first
):
    always_draft(monkeypatch)
    with llathe.load(write("both"), draft="mtp") as model:
        first = model.generate(PROMPT, **OPTIONS, speculate=speculate_first)
        prompt = [*PROMPT, *first.tokens, 4, 5]
        done = model.generate(prompt, **OPTIONS)
        assert done.cached_tokens > len(PROMPT) and done.accepted_tokens
        assert done.logprobs == model.generate(prompt, **OPTIONS, speculate=False).logprobs


@pytest.mark.parametrize(
    ("tensors", "message"),
    [(None, "holds no multi-token"), (TENSORS | {"blk.2.ffn_up.weight": None}, "lacks tensor")],
)
def test_a_head_that_is_missing_or_damaged_is_an_error_only_if_asked_for(write, tensors, message):
    path = write("declared", DECLARED, tensors)
    with llathe.load(path, device="reference") as model:
        assert [note.partition(":")[0] for note in model.notes] == [PREDICTION_HEAD_NOTE]
    with pytest.raises(llathe.ModelError, match=message):
        llathe.load(path, draft="mtp")


def test_a_separate_head_must_have_its_own_trunk(write):
    trunk = write("trunk", None, None)
    head = only_the_head(write, trunk, DECLARED | {"qwen35.block_count": 5})
    with pytest.raises(llathe.ModelError, match="only a prediction head"):
        llathe.load(head)
    with pytest.raises(llathe.ModelError, match="a head for 4 layers"):
        llathe.load(trunk, draft=head)


def test_a_folders_head_becomes_the_last_block(tmp_path):
    names = {"nextn.eh_proj": "fc", "nextn.enorm": "pre_fc_norm_embedding"}
    names |= {"nextn.hnorm": "pre_fc_norm_hidden", "nextn.shared_head_norm": "norm"}
    layer = NAMES | {f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"}
    layer["post_attention_norm"] = "post_attention_layernorm"
    weights = {"model.norm.weight": np.zeros(64, np.float32)}
    weights["model.embed_tokens.weight"] = np.ones((272, 64), np.float32)
    for name, values in HEAD.items():
        stored = values - 1 if values.ndim == 1 else values
        if name in names:
            weights[f"mtp.{names[name]}.weight"] = stored
        else:
            weights |= {f"{x}.layers.0.{layer[name]}.weight": stored for x in ("model", "mtp")}
    config = {"model_type": "qwen3_5_text", "num_hidden_layers": 1, "head_dim": 16}
    config |= {"layer_types": ["full_attention"], "tie_word_embeddings": True}
    checkpoint = open_checkpoint(write_tiny_folder(tmp_path, config=config, weights=weights))
    assert (build(checkpoint).notes, build(checkpoint).layers) == ((), 1)
    assert checkpoint.metadata["qwen35.attention.recurrent_layers"].tolist() == [False] * 2
    for name, values in HEAD.items():
        stored = checkpoint.tensors[f"blk.1.{name}.weight"].floats()
        np.testing.assert_allclose(stored.reshape(values.shape), values, atol=1e-6)
