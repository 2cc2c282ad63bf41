"""Frozen dataclasses that are quick to define.

`@dataclass(frozen=True)` compiles six methods for each class. Loading a model defines over 100 such
classes, which would take a fifth of the time to its first token. A `Frozen` inherits the methods.
"""

from collections.abc import Callable
from dataclasses import MISSING, Field, FrozenInstanceError, dataclass, field, fields
from operator import attrgetter
from typing import Any, ClassVar, NoReturn, dataclass_transform


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Frozen:
    """Each subclass is a frozen dataclass, with `fields`, `replace` and `__post_init__` as usual.

    It takes no decorator. With `eq=False` among its bases, it and its own subclasses are equal only
    to themselves.
    """

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]
    __match_args__: ClassVar[tuple[str, ...]]
    __defaults: ClassVar[dict[str, Any]]
    __without_default: ClassVar[list[Field[Any]]]
    __compared: ClassVar[Callable[[Any], object]]

    def __init_subclass__(cls, *, eq: bool = True) -> None:
        cls.__doc__ = cls.__doc__ or cls.__name__  # Or it would be made from a signature, slowly.
        declared = fields(dataclass(cls, init=False, repr=False, eq=False))
        cls.__defaults = {x.name: x.default for x in declared}
        cls.__without_default = [x for x in declared if x.default is MISSING]
        cls.__compared = attrgetter("__class__", *(x.name for x in declared if x.compare))
        if not eq:
            cls.__eq__, cls.__hash__ = object.__eq__, object.__hash__  # type: ignore[method-assign]

    def __init__(self, /, *ordered: Any, **named: Any) -> None:
        given = dict(zip(self.__match_args__, ordered, strict=False), **named)
        values = self.__defaults | given
        if len(given) < len(ordered) + len(named) or len(values) > len(self.__defaults):
            raise TypeError(f"{type(self).__name__} takes {', '.join(self.__defaults)}, once each")
        for each in self.__without_default:
            if each.name not in given:
                if each.default_factory is MISSING:
                    raise TypeError(f"{type(self).__name__} needs {each.name}")
                values[each.name] = each.default_factory()
        object.__setattr__(self, "__dict__", values)
        self.__post_init__()

    def __post_init__(self) -> None:
        pass

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        compared = type(self).__compared
        return compared(self) == compared(other)

    def __hash__(self) -> int:
        return hash(type(self).__compared(self))

    def __repr__(self) -> str:
        shown = (f"{x.name}={getattr(self, x.name)!r}" for x in fields(self) if x.repr)
        return f"{type(self).__qualname__}({', '.join(shown)})"

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise FrozenInstanceError(f"cannot change {type(self).__name__}.{name}")

    __delattr__ = __setattr__
