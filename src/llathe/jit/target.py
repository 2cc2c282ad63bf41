"""A tier: the shape of a processor family's vectors, and its spelling of the primitives."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

Primitive = Callable[..., Any]


@dataclass(frozen=True)
class Tier:
    name: str
    lanes: int
    """32-bit lanes in a vector register."""
    registers: int
    by_lane: bool = False
    """Whether a multiply can take one lane of a register for an operand, with no broadcast."""
    architecture: str | None = None
    """The first word of the target triples that this tier is for; None for any."""
    cpu: str = ""
    """The processor that LLVM schedules for."""
    features: tuple[str, ...] = ()
    """What the host must have, in LLVM's names."""
    primitives: tuple[Primitive, ...] = field(default=(), compare=False, repr=False)
    """Those that it has instructions for. Each replaces the portable one of the same name."""
    stand_ins: tuple[Primitive, ...] | None = field(default=None, compare=False, repr=False)
    """Under emulation, the few that are used in their place."""

    @property
    def is_emulated(self) -> bool:
        return self.stand_ins is not None

    def has(self, primitive: Primitive) -> bool:
        """Kernels choose their arithmetic by this, which is the same under emulation."""
        return any(own.__name__ == primitive.__name__ for own in self.primitives)

    def spelling(self, portable: Primitive) -> Primitive:
        primitives = self.primitives if self.stand_ins is None else self.stand_ins
        return next((own for own in primitives if own.__name__ == portable.__name__), portable)

    def extended(self, name: str, features: str, *primitives: Primitive, **changes: Any) -> "Tier":
        """A later processor, which also has `features`, given as words, and `primitives`."""
        changes["features"] = (*self.features, *features.split())
        return replace(self, name=name, primitives=(*primitives, *self.primitives), **changes)

    def emulated(self, host: "Tier", *stand_ins: Primitive) -> "Tier":
        """The same layouts, tiles and arithmetic, on portable primitives compiled for `host`."""
        return replace(
            self,
            name=self.name.removesuffix(":emulated") + ":emulated",
            architecture=host.architecture,
            cpu=host.cpu,
            features=host.features,
            stand_ins=tuple(own for own in stand_ins if self.has(own) and host.has(own)),
        )
