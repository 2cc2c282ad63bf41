"""The options that several commands share, under llama.cpp's names where it has them."""

import os
import re
import sys
from typing import Annotated, Any

from llathe.cli import flags
from llathe.cli.flags import Argument, Option
from llathe.cli.placement import overridden_layers, place
from llathe.errors import RequestError
from llathe.frozen import Frozen

SOURCES = "A GGUF file, a Hugging Face folder, owner/repo[:TYPE], or a name from `llathe list`."
LONGEST_LIST = 10_000
NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
ON, OFF = ("1", "on", "true", "enabled"), ("0", "off", "false", "disabled")

ModelArgument = Annotated[str | None, Argument(metavar="[MODEL]", help=SOURCES)]
ModelOption = Annotated[str | None, Option("-m", "--model", help="The model, given by name.")]
Quant = Annotated[str | None, Option("--quant", help="Quantize float weights to this type.")]
Threads = Annotated[
    int | None, Option("-t", "--threads", help="Threads; `llathe info` shows the default.")
]
Context = Annotated[
    int, Option("-c", "--ctx-size", min=0, help="Most tokens a request; 0 is the model's own.")
]
KeyType = Annotated[
    str | None,
    Option("-ctk", "--cache-type-k", "--kv", help="KV cache type: f16 (default), bf16, q8_0, f32."),
]
ValueType = Annotated[
    str | None, Option("-ctv", "--cache-type-v", help="The same: keys and values share a type.")
]
Compute = Annotated[str, Option("--compute", help="Activations: auto, int8 or f32.")]
Splitter = Annotated[
    str | None,
    Option(
        "--splitter",
        "--pre-tokenizer",
        help="The BPE pre-tokenizer, if the file's is missing or unknown.",
    ),
]
FlashAttention = Annotated[
    str, Option("-fa", "--flash-attn", help="Accepted; attention is always flash attention.")
]


class Placement(Frozen):
    """The flags that say where a model runs."""

    invocation: flags.Context
    device: Annotated[
        str, Option("-dev", "--device", help="cpu or none, gpu, or reference for NumPy.")
    ] = "cpu"
    gpu_layers: Annotated[
        str,
        Option(
            *("-ngl", "--n-gpu-layers", "--gpu-layers"),
            metavar="N",
            help="The last N layers, or all, go to the GPU, if there is one.",
        ),
    ] = "0"
    cpu_moe: Annotated[
        bool, Option("-cmoe", "--cpu-moe", help="Keep the experts on the CPU, beside a GPU.")
    ] = False
    cpu_moe_layers: Annotated[
        int, Option("-ncmoe", "--n-cpu-moe", min=0, help="Keep only those of so many first layers.")
    ] = 0
    overrides: Annotated[
        list[str] | None,
        Option(
            *("-ot", "--override-tensor"),
            metavar="PATTERN=CPU",
            help="The same, for the experts whose tensors match, as in exps=CPU.",
        ),
    ] = None

    def arguments(self) -> dict[str, Any]:
        """Keyword arguments for `llathe.load`."""
        overridden = overridden_layers(self.overrides or (), say)
        cpu_moe = self.cpu_moe or overridden is True or max(overridden, self.cpu_moe_layers)
        given = flags.given_flags(self.invocation, vars(self))
        return place(given.get("device"), given.get("gpu_layers"), cpu_moe, say)


class Loading(Placement):
    """The flags that say how a model is run. A command takes them as one parameter."""

    threads: Threads = None
    batch_size: Annotated[
        int, Option("-b", "--batch-size", min=1, help="An upper limit on -ub.")
    ] = 2048
    step_size: Annotated[
        int, Option("-ub", "--ubatch-size", min=1, help="Most tokens in one step.")
    ] = 512
    key_type: KeyType = None
    value_type: ValueType = None
    compute: Compute = "auto"
    quant: Quant = None
    flash_attention: FlashAttention = "on"

    def arguments(self) -> dict[str, Any]:
        """Keyword arguments for `llathe.load`."""
        if self.flash_attention.lower() in OFF:
            say(f"-fa {self.flash_attention} changes nothing: attention is always flash attention")
        return super().arguments() | {
            "quant": self.quant,
            "threads": self.threads,
            "compute": self.compute,
            "kv": cache_type(self.key_type, self.value_type),
            "batch_size": min(self.batch_size, self.step_size),
        }


class Drafting(Frozen):
    """The flags that say what proposes tokens for speculative decoding."""

    draft: Annotated[
        str | None,
        Option(
            *("-md", "--model-draft", "--spec-draft-model", "-hfd", "--hf-repo-draft"),
            help="A small model that drafts; mtp for the model's own head, or lookup for neither.",
        ),
    ] = None
    draft_max: Annotated[
        int | None,
        Option(
            *("--draft-max", "--draft", "--draft-n", "--spec-draft-n-max"),
            min=0,
            help="Most tokens in a draft.",
        ),
    ] = None
    unused_draft_number: Annotated[
        list[float] | None,
        Option(
            *("--draft-min", "--draft-n-min", "--spec-draft-n-min"),
            *("--draft-p-min", "--spec-draft-p-min"),
            help="Accepted; a draft's length follows its measured acceptance and cost.",
        ),
    ] = None

    def arguments(self) -> dict[str, Any]:
        """Keyword arguments for `llathe.load`."""
        if self.unused_draft_number:
            say("--draft-min and --draft-p-min change nothing: a draft's length follows its gain")
        return {"draft": self.draft, "draft_max": self.draft_max}


class Adapting(Frozen):
    """The flags that name LoRA adapters."""

    lora: Annotated[
        list[str] | None,
        Option(
            "--lora", metavar="FILE", help="An adapter: a GGUF file, PEFT folder or owner/repo."
        ),
    ] = None
    lora_scaled: Annotated[
        list[str] | None,
        Option("--lora-scaled", metavar="FILE:SCALE", help="The same, scaled; or FILE SCALE."),
    ] = None

    def arguments(self) -> dict[str, Any]:
        """Keyword arguments for `llathe.load`."""
        adapters = [(source, 1.0) for source in _comma_separated(self.lora)]
        for item in _comma_separated(self.lora_scaled):
            source, _, scale = item.rpartition(":")
            if not source or not re.fullmatch(NUMBER, scale):
                raise RequestError(f"--lora-scaled takes FILE:SCALE or FILE SCALE, not {item!r}")
            adapters.append((source, float(scale)))
        return {"lora": adapters} if adapters else {}


def _comma_separated(values: list[str] | None) -> list[str]:
    """llama.cpp's lists of files. A file whose name has a comma is taken whole."""
    items: list[str] = []
    for value in values or ():
        whole = any(map(os.path.exists, (value, value.rpartition(":")[0])))
        items += [value] if whole else value.split(",")
    return items


def on_off_or_auto(flag: str, value: str) -> str:
    """Any of llama.cpp's words for the three."""
    for meaning, words in (("on", ON), ("off", OFF), ("auto", ("auto", "-1"))):
        if value.lower() in words:
            return meaning
    raise RequestError(f"{flag} must be on, off or auto, not {value!r}")


def model_source(argument: str | None, option: str | None) -> str:
    """The model, which is the first argument or -m."""
    if argument is not None and option is not None:
        raise RequestError(f"two models were given: {argument!r} and {option!r}")
    if not (source := argument or option):
        raise RequestError("name a model, as the first argument or with -m")
    return source


def cache_type(keys: str | None, values: str | None) -> str:
    """The type that -ctk or -ctv names."""
    if keys and values and keys.lower() != values.lower():
        raise RequestError(f"keys and values share one cache type, not {keys} and {values}")
    return (keys or values or "f16").lower()


def number_list(flag: str, texts: list[str], least: int = 0) -> list[int]:
    """The numbers in lists such as `1,2,8-32*2,100-300+100`."""
    numbers: list[int] = []
    for item in ",".join(texts).split(","):
        if not (match := re.fullmatch(r"(\d{1,9})(?:-(\d{1,9})(?:([+*])(\d{1,9}))?)?", item)):
            raise RequestError(
                f"{flag} takes numbers and ranges such as 1,4-8,16-64*2,100-300+100, not {item!r}"
            )
        number, last, step = int(match[1]), int(match[2] or match[1]), int(match[4] or 1)
        if number < least:
            raise RequestError(f"{flag} must be at least {least}, not {number}")
        if number > last:
            raise RequestError(f"the range {item} of {flag} is empty")
        while number <= last:
            numbers.append(number)
            number = number * step if match[3] == "*" else number + step
            if len(numbers) > LONGEST_LIST:
                raise RequestError(f"the range {item} of {flag} has over {LONGEST_LIST} values")
    return numbers


def say(*messages: str) -> None:
    """Print each message on standard error, after the program's name."""
    for message in messages:
        print(f"llathe: {message}", file=sys.stderr)
