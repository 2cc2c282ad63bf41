"""The record that says how one transformers `model_type` translates to GGUF."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, field
from typing import Any, Literal

from llathe.formats.fields import Fields
from llathe.formats.tensor import Tensor
from llathe.frozen import Frozen

Keys = dict[str, Any]
"""GGUF hyperparameters without the architecture's prefix, such as `block_count`."""
Tensors = dict[str, Tensor]
"""Tensors by their GGUF names."""
Changes = dict[str, Tensor | None]
"""New or replaced tensors by name. None removes one."""

# transformers' names for each activation that graphs have.
SILU = ("silu", "swish")
TANH_GELU = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")


class ModelType(Frozen):
    """How a Hugging Face folder of one `model_type` differs from a plain Llama-style folder."""

    name: str
    """The value of `model_type` in config.json."""
    activations: tuple[str, ...]
    """The values of `hidden_act` that mean the graph's activation. Any other is refused."""
    _: KW_ONLY
    section: str | None = None
    """The object in config.json that holds the text model's settings, if not the top level."""
    applies: Callable[[Fields], bool] = field(default=lambda config: True)
    """Whether a config is of this architecture, where two share the `model_type`."""
    config_names: Mapping[str, str] = field(default_factory=dict)
    """Config keys that are named differently, each with Llama's name for it."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """transformers' defaults, for the keys that published configs leave out."""
    adjust_config: Callable[[Fields], Mapping[str, Any]] = field(default=lambda config: {})
    """Returns config values to add or replace, where Llama's meaning takes more than a new name."""
    fixed_flags: Mapping[str, bool] = field(default_factory=dict)
    """Config flags that change results, each with the only value that the graph supports."""
    layer_norm: bool = False
    """Whether the norms are LayerNorm rather than RMSNorm, which changes the epsilon's key."""
    rope: bool = True
    """Whether positions are rotary."""
    pools: Literal["never", "if told", "always"] = "never"
    """Whether it is an embedder or a reranker. Its modules.json or its classifier may tell."""
    extra_keys: Callable[[Fields], Keys] = field(default=lambda config: {})
    """Reads the hyperparameters that not every family has. They override the usual ones."""
    tensor_names: Mapping[str, str] = field(default_factory=dict)
    """Modules that are named differently, without the layer's prefix, each with its GGUF name."""
    skipped_tensors: tuple[str, ...] = ()
    """Regular expressions that find stored tensors which are not the text model's weights."""
    head_names: Mapping[str, str] | None = None
    """None if it can have no prediction head. For one that is stored as `mtp.*`: expressions for
    the starts of its names, each with what stands there when it is the layer after the last."""
    convert: Callable[[Tensors, Keys], Mapping[str, Tensor | None]] = field(
        default=lambda tensors, keys: {}
    )
    """Returns `Changes` to the tensors whose values or layout differ in GGUF."""


ModelTypes = Mapping[str, Sequence[ModelType]]
"""The model types that translate to each GGUF architecture."""
