"""Opens the checkpoint that a source names, and quantizes it on the way if asked."""

import os

from llathe.formats.checkpoint import Checkpoint
from llathe.models import open_checkpoint


def read_checkpoint(
    source: str | os.PathLike[str], quant: str | None, *, progress: bool
) -> Checkpoint:
    """The checkpoint of a file, a folder or a repository. `quant` names a mix such as Q4_K_M."""
    if quant is None:
        return open_checkpoint(source, progress=progress)
    from llathe.formats.quantize import find_mix, quantize_checkpoint

    find_mix(quant)  # A mistyped name should not wait for a download.
    return quantize_checkpoint(open_checkpoint(source, progress=progress), quant)


def weight_bytes(checkpoint: Checkpoint) -> int:
    return sum(tensor.nbytes for tensor in checkpoint.tensors.values())
