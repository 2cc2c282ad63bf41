"""Prediction heads in folders. transformers runs none, but a head's block is one of its layers."""

import json
from dataclasses import replace

import numpy as np
import pytest
from support import families, families_scans
from support.checkpoints import TOLERANCE
from support.oracles import require_modules

from llathe.backends import Settings, open_backend
from llathe.graph import Batch, Span
from llathe.models import build, open_checkpoint
from llathe.models.prediction_head import build_head

pytestmark = pytest.mark.oracle

TOKENS = list(range(5, 17))
# Each trunk is just the layers that its head has: its case, its config, the stored names of the
# head's eh_proj, enorm, hnorm and last norm, and where the head's copy of a layer goes.
HEADS = {
    "qwen35-moe": (
        families_scans,
        {"num_hidden_layers": 1, "layer_types": ["full_attention"]},
        ["mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"],
        "mtp.layers.",
    ),
    "nemotron-h-latent": (
        families_scans,
        {"num_hidden_layers": 2, "hybrid_override_pattern": "*E"},
        [f"mtp.layers.{x}" for x in ("0.eh_proj", "0.enorm", "0.hnorm", "1.final_layernorm")],
        "mtp.layers.",
    ),
    "deepseek-v3": (
        families,
        {"num_hidden_layers": 1, "first_k_dense_replace": 0},
        [f"model.layers.1.{x}" for x in ("eh_proj", "enorm", "hnorm", "shared_head.norm")],
        None,
    ),
}


@pytest.mark.parametrize("name", HEADS)
def test_a_head_is_its_layers_after_a_projection(name, tmp_path):
    require_modules("torch", "transformers")
    import torch
    from safetensors.torch import load, save_file

    module, config, own_names, layers = HEADS[name]
    case = replace(module.CASES[name], config=module.CASES[name].config | config)
    torch.manual_seed(0)
    model = module._random_model(case).eval().requires_grad_(False)
    model.save_pretrained(tmp_path)
    width, is_qwen = model.config.hidden_size, name.startswith("qwen")
    projection = torch.randn(width, 2 * width) / width**0.5
    scales, hidden = 1 + torch.randn(3, width) / 4, torch.randn(len(TOKENS), width)

    tensors = load((tmp_path / "model.safetensors").read_bytes())
    for stored in [stored for stored in tensors if ".layers." in stored]:
        rest = stored.partition(".layers.")[2]
        tensors[layers + rest if layers else f"model.layers.1{rest[1:]}"] = tensors[stored].clone()
    for stored, values in zip(own_names, [projection, *(scales - int(is_qwen))], strict=True):
        tensors[f"{stored}.weight"] = values.clone()
    save_file(tensors, tmp_path / "model.safetensors")
    saved = json.loads((tmp_path / "config.json").read_text()) | {"num_nextn_predict_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(saved))

    epsilon = saved.get("layer_norm_epsilon") or saved["rms_norm_eps"]
    halves = zip([model.get_input_embeddings()(torch.tensor(TOKENS)), hidden], scales, strict=False)
    x = torch.cat([torch.rms_norm(half, [width], scale, epsilon) for half, scale in halves], 1)
    last_norm = getattr(model.base_model, "norm_f", None) or model.base_model.norm
    last_norm.weight.copy_(scales[2] - int(is_qwen))
    expected = model(inputs_embeds=(x @ projection.T)[None], use_cache=False).logits[0].numpy()

    checkpoint = open_checkpoint(tmp_path)
    assert build(checkpoint).notes == ()
    graph, settings = build_head(checkpoint, checkpoint, 16), Settings(16, 1, kv="f32")
    batch = replace(Batch.of([Span(TOKENS, 0, [0], len(TOKENS))]), inputs=hidden.numpy())
    logits = open_backend("reference").compile(graph, settings).run(batch)
    np.testing.assert_allclose(logits, expected, atol=TOLERANCE * expected.std())
