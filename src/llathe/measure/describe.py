"""A benchmark's metadata: the commit, the processor and the model's size."""

import platform
import re
import subprocess
from collections import Counter
from contextlib import suppress
from pathlib import Path

from llathe.errors import RequestError
from llathe.formats.checkpoint import Checkpoint
from llathe.frozen import Frozen
from llathe.graph import Experts
from llathe.models import Architecture

SOURCE = Path(__file__).parents[2]
"""The folder that holds the package that is running."""


def git(folder: Path, *arguments: str) -> bytes:
    """Run git in `folder` and return its output. It takes no lock and refreshes no index."""
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    try:
        return subprocess.run(command, capture_output=True, check=True).stdout
    except FileNotFoundError:
        raise RequestError("git is not installed") from None
    except subprocess.CalledProcessError as error:
        raise RequestError(f"git: {error.stderr.decode(errors='replace').strip()}") from None


def build(source: Path = SOURCE) -> tuple[str, int]:
    """A checkout's commit and its number of commits, or else the installed version and 0."""
    from importlib.metadata import version

    if source.name == "src" and (source.parent / ".git").exists():
        with suppress(RequestError):
            commit = git(source, "rev-parse", "--short", "HEAD").decode().strip()
            suffix = "-dirty" if git(source, "status", "--porcelain", ".") else ""
            return commit + suffix, int(git(source, "rev-list", "--count", "HEAD"))
    return version("llathe"), 0


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists() and (name := re.search(r"model name\s*: (.+)", cpuinfo.read_text())):
        return name[1]
    return platform.processor() or platform.machine()


class Weights(Frozen):
    """A model's parameter count, and its bytes by tensor type, the commonest type first."""

    count: int
    bytes_by_type: dict[str, int]

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Weights":
        counts: Counter[str] = Counter()
        sizes: Counter[str] = Counter()
        for tensor in checkpoint.tensors.values():
            counts[tensor.type.name] += tensor.rows * tensor.columns
            sizes[tensor.type.name] += tensor.nbytes
        return cls(counts.total(), {name: sizes[name] for name, _ in counts.most_common()})

    @property
    def size(self) -> int:
        return sum(self.bytes_by_type.values())

    @property
    def main_type(self) -> str:
        return next(iter(self.bytes_by_type))


def active_weights(checkpoint: Checkpoint, architecture: Architecture) -> tuple[int, int]:
    """The parameters and bytes that one token uses: all but the experts that it does not choose."""
    tensors = [checkpoint.tensors[name] for name in architecture.tensors]
    count = sum(tensor.rows * tensor.columns for tensor in tensors)
    size = sum(tensor.nbytes for tensor in tensors)
    for node in architecture.graph.nodes:
        if isinstance(node, Experts):
            idle = node.count - node.router.used
            count -= idle * sum(tensor.shape[1] * tensor.columns for tensor in node.matrices)
            size -= idle * sum(tensor.shape[1] * tensor.row_bytes for tensor in node.matrices)
    return count, size


def format_bytes(size: int) -> str:
    power = min(3, max(1, (size.bit_length() - 1) // 10))
    return f"{size / 1024**power:.2f} {' KMG'[power]}iB"


def format_count(count: int) -> str:
    return f"{count / 1e9:.2f} B" if count >= 1e9 else f"{count / 1e6:.2f} M"
