"""The programs that can be compared: this llathe, one from a git revision, and llama-bench."""

import io
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from zipfile import ZipFile

from llathe.errors import LlatheError, RequestError
from llathe.frozen import Frozen
from llathe.measure.compare import Test
from llathe.measure.describe import SOURCE, git
from llathe.measure.results import parse_results

_FLAGS = {
    "model": "-m",
    "n_threads": "-t",
    "n_batch": "-b",
    "n_ubatch": "-ub",
    "n_depth": "-d",
}
_BENCH_FROM_FOLDER = (
    "import sys; sys.path.insert(0, sys.argv.pop(1)); from llathe.cli.main import main; "
    "sys.exit(main(['bench', *sys.argv[1:]]))"
)


class Contender(Frozen):
    """One side of a comparison: a `command` that takes llama-bench's flags."""

    name: str
    command: Sequence[str]

    def measure(self, test: Test) -> float:
        """Run one test in a new process, and return its tokens a second."""
        flags = _flags(test)
        done = subprocess.run(
            [*self.command, *flags],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if done.returncode:
            last_words = "\n".join(done.stderr.strip().splitlines()[-5:])
            raise LlatheError(
                f"{self.name} ended with status {done.returncode} on {shlex.join(flags)}\n"
                f"{last_words}".strip()
            )
        result, *others = parse_results(done.stdout, f"the output of {self.name}")
        if others:
            raise RequestError(f"{self.name} ran several tests: its own flags may add no list")
        return fmean(result.speeds)


def _flags(test: Test) -> list[str]:
    prompt, generated, kv = test["n_prompt"], test["n_gen"], test["type_k"]
    flags = {flag: test[field] for field, flag in _FLAGS.items()}
    flags |= {"-ctk": kv, "-ctv": kv, "-p": prompt, "-n": generated, "-o": "jsonl"}
    if prompt and generated:
        flags |= {"-p": 0, "-n": 0, "-pg": f"{prompt},{generated}"}
    return [str(word) for pair in flags.items() for word in pair]


def is_result_file(name: str) -> bool:
    path = Path(name)
    if name == "llathe" or path.is_dir() or not path.exists():
        return False
    return path.suffix in (".json", ".jsonl", ".csv") or not shutil.which(str(path.absolute()))


def find_command(name: str, stack: ExitStack) -> list[str]:
    """The bench command for `name`: `llathe`, a path, a revision or a program on PATH, in order.

    A revision is unpacked into a folder that lasts as long as `stack`.
    """
    if name == "llathe":
        return _bench_from(SOURCE)
    if Path(name).is_file():
        return [str(Path(name).absolute())]
    try:
        root = Path(git(Path(), "rev-parse", "--show-toplevel").decode().rstrip("\r\n"))
        commit = git(root, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
    except RequestError as error:
        if program := shutil.which(name):
            return [program]
        raise RequestError(f"{name!r} is not a file, a program or a revision ({error})") from None
    revision = commit.decode().strip()
    if not git(root, "ls-tree", revision, "src/llathe/cli/bench.py"):
        raise RequestError(f"the revision {name} of {root} has no `llathe bench`")
    folder = Path(stack.enter_context(TemporaryDirectory(prefix="llathe-")))
    ZipFile(io.BytesIO(git(root, "archive", "--format=zip", revision, "src"))).extractall(folder)
    return _bench_from(folder / "src")


def _bench_from(source: Path) -> list[str]:
    return [sys.executable, "-P", "-c", _BENCH_FROM_FOLDER, str(source)]
