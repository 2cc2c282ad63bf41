"""A family is one file, and nothing else in the package has to know of it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from support.forward import exact_logits
from support.tiny_folder import folder_weights, write_tiny_folder

import llathe
from llathe.models import open_checkpoint

NOVEL = """
from llathe.formats.model_type import SILU, ModelType
from llathe.models.family import family
from llathe.models.llama import llama, permute_qk

@family("novel", ModelType(
    "novel_lm", SILU, config_names={"width": "hidden_size"}, convert=permute_qk,
    tensor_names={"mlp.w2": "ffn_down"},
))
def novel(model):
    return llama(model)
"""
USER = """
from support.forward import exact_logits
from llathe.models import build, open_checkpoint
checkpoint = open_checkpoint("novel")
assert build(checkpoint).family == "novel"
exact_logits(checkpoint, [1, 2, 3]).tofile("logits")
"""


def test_a_file_added_to_models_loads_a_folder_with_its_own_names(tmp_path):
    package = shutil.copytree(Path(llathe.__file__).parent, tmp_path / "llathe")
    (package / "models" / "novel.py").write_text(NOVEL)
    weights = {name.replace("down_proj", "w2"): x for name, x in folder_weights().items()}
    config = {"model_type": "novel_lm", "hidden_size": None, "width": 64}
    write_tiny_folder(tmp_path / "novel", config=config, weights=weights)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    subprocess.run([sys.executable, "-c", USER], cwd=tmp_path, env=environment, check=True)
    expected = exact_logits(open_checkpoint(write_tiny_folder(tmp_path / "llama")), [1, 2, 3])
    np.testing.assert_array_equal(np.fromfile(tmp_path / "logits", np.float32), expected.ravel())
