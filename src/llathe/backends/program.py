"""What the engine needs from a back end."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import field
from typing import NamedTuple, Protocol, Self

from llathe.errors import RequestError
from llathe.formats.tensor import Floats
from llathe.frozen import Frozen
from llathe.graph import Batch, Graph, Paged

COMPUTE_MODES = ("auto", "int8", "f32")
KV_BYTES_PER_VALUE = {"f16": 2.0, "bf16": 2.0, "q8_0": 34 / 32, "f32": 4.0}


class Settings(Frozen):
    """`context` bounds positions, `pages` the KV cache, and `max_tokens` a batch's rows.
    `slots` is how many recurrent states there can be.

    Memory for these is taken when a batch first uses it. `auto` and `int8` both quantize the
    activations of quantized weights, and `int8` takes 8 bits in some cases where `auto` takes 16.
    While a graph is compiled, `advance` is told how many more bytes of its tensors are loaded.
    """

    context: int
    pages: int
    max_tokens: int = 512
    compute: str = "auto"
    kv: str = "f16"
    slots: int = 1
    advance: Callable[[int], None] = field(default=lambda size: None, compare=False, repr=False)

    def __post_init__(self) -> None:
        for name, allowed in (("compute", COMPUTE_MODES), ("kv", tuple(KV_BYTES_PER_VALUE))):
            if (value := getattr(self, name)) not in allowed:
                raise RequestError(f"{name} must be one of {', '.join(allowed)}, not {value!r}")
        for name in ("context", "pages", "max_tokens", "slots"):
            if not isinstance(value := getattr(self, name), int) or not 0 < value < 2**31:
                raise RequestError(
                    f"{name} must be a whole number from 1 to 2**31 - 1, not {value!r}"
                )

    def bytes_per_position(self, graph: Graph) -> int:
        """What the KV cache takes for one token that every window still covers."""
        values = sum(state.elements_per_token for state in graph.states if isinstance(state, Paged))
        return round(values * KV_BYTES_PER_VALUE[self.kv])


class InterruptedStepError(Exception):
    """`interrupt` cut a step short.

    The batch's page copies were made, but the cache at its positions is undefined, and so are
    the slots that it writes.
    """


class Timing(NamedTuple):
    """One operator's run. `bytes` counts the weights or the cached keys and values that it read."""

    name: str
    start: float
    seconds: float
    bytes: int
    multiply_adds: int
    operands: str
    """What was multiplied: "f32", "bf16", "int16" or "int8"."""


class Limits(Frozen):
    """What a whole device can do in a second."""

    bytes: float
    multiply_adds: dict[str, float]
    """By operands, as in `Timing`."""


class Program(ABC):
    """A compiled model with its KV cache. One thread at a time may call `run`.

    `states` says what its layers keep for each sequence, and `needs_whole_texts` whether a sequence
    must be one span.
    """

    page_size: int
    shortlists = False
    """Whether it gains by a batch's `shortlist`."""
    epilogue_threads = 0
    """That run a batch's `epilogue`. With none, a batch must not have one."""

    def __init__(self, graph: Graph, settings: Settings) -> None:
        self.settings = settings
        self.states, self._recurrent = graph.states, graph.slot_bytes > 0
        self.input_width = graph.input.width if graph.input else 0
        self.needs_whole_texts = graph.needs_whole_texts
        self.vocabulary = graph.table_rows("token") or 0
        self._token_types = graph.table_rows("segment")
        self._adapters = graph.adapters
        self._context = min(settings.context, graph.table_rows("position") or settings.context)

    def run(self, batch: Batch) -> Floats:
        """Cache the batch's keys and values, and return logits [len(batch.outputs), vocabulary].

        The result is the caller's to keep and to change.
        """
        self._check(batch)
        return self._run(batch)

    def hidden(self) -> Floats:
        """The graph's second result [rows, width] in the last step. The next overwrites it."""
        raise RequestError("this back end gives only logits")

    def compile_kernels(self) -> None:  # noqa: B027
        """Compile now whatever a step of any size could need. From any thread."""

    def profile(self, batch: Batch) -> list[Timing]:
        """Run a batch, and say where the time went."""
        raise RequestError("this back end cannot time its operators")

    def _check(self, batch: Batch) -> None:
        batch.check(
            max_tokens=self.settings.max_tokens,
            vocabulary=self.vocabulary or None,
            context=self._context,
            pages=self.settings.pages,
            page_size=self.page_size if self.states else None,
        )
        if self._token_types == 1 and batch.token_types.any():
            raise RequestError("the model has one token type, and so takes no second segment")
        shape = (len(batch.tokens), self._adapters)
        if self._adapters and batch.adapter_scales(self._adapters).shape != shape:
            raise RequestError(f"the batch needs adapters' scales of shape {list(shape)}")
        if width := self.input_width:
            shape = (len(batch.tokens), width)
            if batch.inputs is None or batch.inputs.shape != shape:
                raise RequestError(f"the batch needs inputs of shape {list(shape)}")
        if self._recurrent:
            batch.check_slots(self.settings.slots)

    @abstractmethod
    def _run(self, batch: Batch) -> Floats: ...

    @abstractmethod
    def interrupt(self) -> None:
        """From any thread: make a step in progress raise InterruptedStepError soon.

        With no step in progress, nothing happens.
        """

    @abstractmethod
    def close(self) -> None:
        """Release threads and memory, after any step in progress has ended."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Backend(Protocol):
    @property
    def name(self) -> str:
        """What really runs, such as "cpu avx2"."""

    @property
    def threads(self) -> int: ...

    @property
    def page_size(self) -> int:
        """Positions in a page of the KV cache."""

    def compile(self, graph: Graph, settings: Settings, beside: Program | None = None) -> Program:
        """A program may share its threads and common weights with one that it runs `beside`.

        The two then take turns, and an interrupt may hit either. Close the later one first.
        """
