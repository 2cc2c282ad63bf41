"""The `llathe` program. It imports only the command that is asked for, so that it starts fast."""

import gc
import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING

from llathe.errors import LlatheError, RequestError

if TYPE_CHECKING:
    import click

# Command `a-b` is the function `command` of the module llathe.cli.a_b.
COMMANDS = {
    "run": "Answer a prompt, or hold a conversation",
    "serve": "Answer editors and other programs over HTTP",
    "pull": "Download a model",
    "list": "List the models on this machine",
    "rm": "Delete a downloaded model",
    "batch": "Answer a file of requests in OpenAI's batch format",
    "embed": "Write a vector for each line of a text",
    "bench": "Measure prompt and decoding speed",
    "batched-bench": "Measure speed with many sequences at once",
    "profile": "Show where the time goes, against this machine's limits",
    "compare": "Compare the speed of two revisions, result files or engines",
    "perplexity": "Measure how well a model predicts a text, or follows another",
    "quantize": "Write a model as a GGUF file of smaller weights",
    "tokenize": "Show the ids and pieces of a text",
    "info": "Describe this machine and a model",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    # OpenBLAS would start a spinning thread for each core, and no kernel uses it.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Start-up makes many objects and no garbage, and the default searches them again and again.
    gc.set_threshold(200_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Not every locale can spell every answer or path. A file or a pipe should lose none of it.
        keep = sys.stdout.isatty() or os.environ.get("PYTHONIOENCODING")
        sys.stdout.reconfigure(encoding=None if keep else "utf-8", errors="replace")
    warnings.formatwarning = lambda message, *_: f"llathe: {message}\n"
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        try:
            _dispatch(name, rest)
        finally:  # A reader that has left shows only now.
            print(end="", flush=True)
    except SystemExit as ending:
        return int(ending.code or 0)
    except KeyboardInterrupt:
        return 130
    except RuntimeError as error:
        # Ctrl-C just as a wait for a thread begins leaves a lock released, and Python raises this.
        if not isinstance(error.__context__, KeyboardInterrupt):
            raise
        return 130
    except BrokenPipeError:
        # The reader has left, and Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (LlatheError, OSError, MemoryError) as error:
        print(f"llathe: {str(error) or 'out of memory'}", file=sys.stderr)
        return 1
    return 0


def _dispatch(name: str, arguments: list[str]) -> None:
    if name in ("-h", "--help"):
        print("Usage: llathe COMMAND [OPTIONS]\n\nCommands:")
        for command, summary in COMMANDS.items():
            print(f"  {command:<15}{summary}")
        print("\n`llathe COMMAND --help` lists a command's options.")
    elif name == "--version":
        from importlib.metadata import version

        print(f"llathe {version('llathe')}")
    elif name in COMMANDS:
        import click

        # Not the command's `main`, which has its own ideas about Ctrl-C and the exit status.
        try:
            chosen = build_command(name)
            with chosen.make_context(f"llathe {name}", arguments) as context:
                chosen.invoke(context)
        except click.exceptions.Exit as ending:
            sys.exit(ending.exit_code)
        except click.ClickException as mistake:
            mistake.show()
            sys.exit(mistake.exit_code)
    else:
        raise RequestError(f"there is no command {name!r}: choose from {', '.join(COMMANDS)}")


def build_command(name: str) -> "click.Command":
    import click

    from llathe.cli.command_line import LlamaCommand, ModelCommand
    from llathe.cli.flags import make_command

    kinds = {"run": LlamaCommand, "serve": LlamaCommand, "list": click.Command, "rm": click.Command}
    module = import_module(f"llathe.cli.{name.replace('-', '_')}")
    return make_command(name, module.command, kinds.get(name, ModelCommand))
