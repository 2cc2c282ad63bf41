"""A tier: an instruction set level, such as AVX2 or NEON with i8mm, that kernels compile for."""

from collections.abc import Callable
from dataclasses import field, replace
from typing import Any

from llathe.frozen import Frozen

Primitive = Callable[..., Any]


class Tier(Frozen):
    """An instruction set level: its vector registers, and the primitives that it has natively."""

    name: str
    lanes: int
    """32-bit lanes in a vector register."""
    registers: int
    by_lane: bool = False
    """Whether a multiply can take one lane of a register for an operand, with no broadcast."""
    embedded_broadcast: bool = False
    """Whether a multiply-add can broadcast a float from memory, and gains by doing so."""
    streams_past_caches: bool = False
    """Whether a non-temporal prefetch gains bandwidth. On Intel's cores it skips the L2 cache,
    whose queue of misses is the longer one."""
    architecture: str | None = None
    """The first word of the target triples that this tier is for; None for any."""
    cpu: str = ""
    """The processor that LLVM schedules for."""
    features: tuple[str, ...] = ()
    """What the host must have, in LLVM's names."""
    implied_features: tuple[str, ...] = ()
    """What every such processor has. A hypervisor may hide their flags, so none is checked."""
    optimized: bool = True
    """Whether LLVM optimizes the IR. Without that, a kernel compiles in about half the time."""
    primitives: tuple[Primitive, ...] = field(default=(), compare=False, repr=False)
    """Native implementations. Each replaces the portable primitive of the same name."""
    host_primitives: tuple[Primitive, ...] | None = field(default=None, compare=False, repr=False)
    """Under emulation, the few native implementations that are still used. Otherwise None."""

    @property
    def is_emulated(self) -> bool:
        return self.host_primitives is not None

    def has(self, primitive: Primitive) -> bool:
        """Whether `primitive` is native. Emulation keeps the answer, and so the same kernels."""
        return any(own.__name__ == primitive.__name__ for own in self.primitives)

    def implementation(self, portable: Primitive) -> Primitive:
        """This tier's own version of a primitive, or else `portable` itself."""
        primitives = self.primitives if self.host_primitives is None else self.host_primitives
        return next((own for own in primitives if own.__name__ == portable.__name__), portable)

    def extended(self, name: str, features: str, *primitives: Primitive, **changes: Any) -> "Tier":
        """A tier that adds `features` (separated by spaces) and `primitives` to this one."""
        changes["features"] = (*self.features, *features.split())
        return replace(self, name=name, primitives=(*primitives, *self.primitives), **changes)

    def emulated(self, host: "Tier", *host_primitives: Primitive) -> "Tier":
        """The same layouts, tiles and arithmetic, on portable primitives compiled for `host`."""
        return replace(
            self,
            name=self.name.removesuffix(":emulated") + ":emulated",
            architecture=host.architecture,
            cpu=host.cpu,
            features=host.features,
            implied_features=host.implied_features,
            host_primitives=tuple(
                own for own in host_primitives if self.has(own) and host.has(own)
            ),
        )
