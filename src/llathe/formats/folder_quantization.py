"""The quantized checkpoints that models' own makers publish: MXFP4 and FP8.

Each stores a matrix as two tensors, its codes and its scales, which become one here.
"""

from pathlib import Path

from llathe.errors import ModelError
from llathe.formats.fields import Fields
from llathe.formats.fp8 import E4M3, expand_fp8
from llathe.formats.model_type import Tensors
from llathe.formats.tensor import Tensor, TensorType
from llathe.frozen import Frozen

U8 = TensorType("U8", -1, 1, 1)
CODE_TYPES = {"mxfp4": U8, "fp8": E4M3}
"""The type of the stored codes, by the config's `quant_method`. GGUF has neither."""


class Quantization(Frozen):
    """A config's `quantization_config`. `block` is the [rows, columns] that share an FP8 scale."""

    codes: TensorType
    block: tuple[int, int] | None = None

    @classmethod
    def of(cls, config: Fields, folder: Path) -> "Quantization | None":
        if "quantization_config" not in config:
            return None
        settings = config.section("quantization_config")
        if (method := settings.text("quant_method", "")) not in CODE_TYPES:
            raise ModelError(
                f"{folder} is quantized for another engine (its config has quantization_config, "
                f"with the method {method!r:.40}): use the model's float weights or a GGUF file"
            )
        if "weight_block_size" not in settings:
            return cls(CODE_TYPES[method])
        rows, columns = settings.array("weight_block_size", (int,), 2)
        if not (0 < rows < 2**31 and 0 < columns < 2**31):
            settings.refuse("weight_block_size", "two positive sizes")
        return cls(CODE_TYPES[method], (rows, columns))

    def join_scales(self, stored: Tensors, folder: Path) -> Tensors:
        """The same tensors, with each pair of codes and scales as one MXFP4 or BF16 tensor."""
        # Activations stay floats here, so their scales are not needed.
        tensors = {n: t for n, t in stored.items() if not n.endswith("activation_scale")}

        def scales_for(codes: Tensor, name: str) -> Tensor:
            if name not in tensors:
                raise ModelError(f"{folder} lacks tensor {name}, the scales of {codes.name}")
            return tensors.pop(name)

        for name, codes in stored.items():
            if codes.type == E4M3:
                tensors[name] = expand_fp8(
                    codes, scales_for(codes, f"{name}_scale_inv"), self.block
                )
            elif codes.type == U8 and name.endswith("_blocks"):
                from llathe.formats.mxfp4 import join_mxfp4  # Only such a folder needs a kernel.

                stem = name.removesuffix("_blocks")
                scales = scales_for(codes, f"{stem}_scales")
                tensors[stem] = join_mxfp4(stem, tensors.pop(name), scales)
        for tensor in tensors.values():
            if tensor.type == self.codes:
                raise ModelError(f"{folder}: tensor {tensor.name} is not part of any known matrix")
        return tensors
