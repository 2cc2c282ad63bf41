"""Scalars and vectors that exist at run time. Python's operators on them emit instructions.

Operands must have one element type; a scalar or a Python number spreads over a vector's lanes.
Integers wrap. Floats are never reassociated or contracted: a kernel's order is its result's order.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn, TypeAlias, TypeVar, Union

from llathe.jit.trace import current, define, emit, tracing
from llathe.jit.types import Type, boolean, i64

Operand: TypeAlias = Union["Value", float]
Index: TypeAlias = Union["Value", int]
Number = TypeVar("Number", int, "Value")
"""For a formula that both Python and a kernel use."""
_Method: TypeAlias = Callable[["Value", Operand], "Value"]


def _arithmetic(floats: str, signed: str, unsigned: str) -> tuple[_Method, _Method]:
    """An operator and its reflection, from its instruction for each kind of type."""

    def apply(left: Operand, right: Operand) -> "Value":
        a, b = matched(left, right)
        instruction = {"f": floats, "i": signed, "u": unsigned}[a.type.kind]
        if not instruction:
            raise TypeError(f"{a.type} has no {floats or signed}")
        result = boolean[a.type.lanes] if "cmp" in instruction else a.type
        return Value(result, define(f"{instruction} {a.typed}, {b.name}"))

    return apply, lambda right, left: apply(left, right)


class Value:
    def __init__(self, type: Type, name: str) -> None:
        self.type, self.name = type, name

    __add__, __radd__ = _arithmetic("fadd", "add", "add")
    __sub__, __rsub__ = _arithmetic("fsub", "sub", "sub")
    __mul__, __rmul__ = _arithmetic("fmul", "mul", "mul")
    __truediv__, __rtruediv__ = _arithmetic("fdiv", "", "")
    # Division is for sizes and indices, which are never negative.
    __floordiv__, __rfloordiv__ = _arithmetic("", "udiv", "udiv")
    __mod__, __rmod__ = _arithmetic("", "urem", "urem")
    __and__, __rand__ = _arithmetic("", "and", "and")
    __or__, __ror__ = _arithmetic("", "or", "or")
    __xor__, __rxor__ = _arithmetic("", "xor", "xor")
    __lshift__, __rlshift__ = _arithmetic("", "shl", "shl")
    __rshift__, __rrshift__ = _arithmetic("", "ashr", "lshr")
    __lt__, __gt__ = _arithmetic("fcmp olt", "icmp slt", "icmp ult")
    __le__, __ge__ = _arithmetic("fcmp ole", "icmp sle", "icmp ule")
    __eq__, _ = _arithmetic("fcmp oeq", "icmp eq", "icmp eq")  # type: ignore[assignment]
    __ne__, _ = _arithmetic("fcmp une", "icmp ne", "icmp ne")  # type: ignore[assignment]

    def __neg__(self) -> "Value":
        return Value(self.type, define(f"fneg {self.typed}")) if self.type.kind == "f" else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        if self.type.kind == "f":
            return intrinsic(f"llvm.fabs.{self.type.suffix}", self.type, self)
        return select(self < 0, -self, self)

    def __bool__(self) -> NoReturn:
        raise TypeError("this value is known only at run time: use `when` or `select`")

    def __getitem__(self, lanes: "Index | slice") -> "Value":
        if isinstance(lanes, slice):
            return self.shuffle(range(self.type.lanes)[lanes])
        if self.type.lanes == 1:
            return self
        lane = as_value(lanes, i64)
        return Value(self.type.element, define(f"extractelement {self.typed}, {lane.typed}"))

    @property
    def typed(self) -> str:
        return f"{self.type.ir} {self.name}"

    def to(self, element: Type) -> "Value":
        """The same numbers in another element type. Floats become integers by `nearest`."""
        source, target = self.type, element[self.type.lanes]
        if source.ir == target.ir:
            return Value(target, self.name)
        wider = target.bits > source.bits
        if source.kind == "f":
            if target.kind != "f":
                raise TypeError("round with `nearest`: LLVM's conversion is undefined for NaN")
            instruction = "fpext" if wider else "fptrunc"
        elif target.kind == "f":
            instruction = "sitofp" if source.kind == "i" else "uitofp"
        else:
            instruction = ("sext" if source.kind == "i" else "zext") if wider else "trunc"
        return Value(target, define(f"{instruction} {self.typed} to {target.ir}"))

    def view(self, element: Type) -> "Value":
        """The same bits, as however many lanes of `element` they fill."""
        target = element[self.type.bits * self.type.lanes // element.bits]
        return Value(target, define(f"bitcast {self.typed} to {target.ir}"))

    def broadcast(self, lanes: int) -> "Value":
        return self if lanes == self.type.lanes else self.shuffle([0] * lanes)

    def shuffle(self, lanes: Iterable[int | None], other: "Value | None" = None) -> "Value":
        """The given lanes of this vector followed by `other`. Without `other`, None is a zero."""
        picks = [self.type.lanes if lane is None else lane for lane in lanes]
        first = self._as_vector()
        second = (constant(self.type, 0) if other is None else other)._as_vector()
        if len(picks) == 1:
            pair = Value(self.type[2], self._shuffled(first, second, picks * 2))
            return pair[0]
        return Value(self.type[len(picks)], self._shuffled(first, second, picks))

    def padded(self, lanes: int) -> "Value":
        """This vector with zeros after it."""
        return self.shuffle(lane if lane < self.type.lanes else None for lane in range(lanes))

    def reduce(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """All lanes combined, half with half: one fixed order for a given length."""
        value = self
        if value.type.lanes.bit_count() != 1:
            raise TypeError(f"{value.type} cannot be halved down to one lane")
        while half := value.type.lanes // 2:
            value = combine(value[:half], value[half:])
        return value

    def sum(self) -> "Value":
        return self.reduce(lambda a, b: a + b)

    def max(self) -> "Value":
        return self.reduce(maximum)

    def min(self) -> "Value":
        return self.reduce(minimum)

    def _as_vector(self) -> str:
        if self.type.lanes > 1:
            return self.typed
        vector = f"<1 x {self.type.ir}>"
        return f"{vector} {define(f'insertelement {vector} poison, {self.typed}, i32 0')}"

    @staticmethod
    def _shuffled(first: str, second: str, picks: list[int]) -> str:
        mask = ", ".join(f"i32 {pick}" for pick in picks)
        return define(f"shufflevector {first}, {second}, <{len(picks)} x i32> <{mask}>")


def constant(type: Type, numbers: float | Sequence[float]) -> Value:
    """One number in every lane of `type`, or a vector of `numbers` with its element type."""
    if isinstance(numbers, Sequence):
        type = type[len(numbers)]
        if len(numbers) > 1:
            elements = (f"{type.element.ir} {type.literal(number)}" for number in numbers)
            return Value(type, f"<{', '.join(elements)}>")
        numbers = numbers[0]
    literal = type.literal(numbers)
    return Value(type, literal if type.lanes == 1 else f"splat ({type.element.ir} {literal})")


def vector_of(scalars: Iterable[Value]) -> Value:
    """A vector with these lanes, of which there are at least two."""
    lanes = list(scalars)
    vector = Value(lanes[0].type[len(lanes)], "poison")
    for index, lane in enumerate(lanes):
        name = define(f"insertelement {vector.typed}, {lane.typed}, i32 {index}")
        vector = Value(vector.type, name)
    return vector


def as_value(operand: Operand, type: Type) -> Value:
    if not isinstance(operand, Value):
        return constant(type, operand)
    if operand.type is type:
        return operand
    if operand.type.element != type.element or operand.type.lanes not in (1, type.lanes):
        raise TypeError(f"expected {type}, not {operand.type}")
    return operand.broadcast(type.lanes)


def matched(*operands: Operand, lanes: int = 1) -> list[Value]:
    """The operands in their common type. Python numbers alone are taken for indices."""
    types = [operand.type for operand in operands if isinstance(operand, Value)] or [i64]
    common = types[0][max(lanes, *(type.lanes for type in types))]
    return [as_value(operand, common) for operand in operands]


def select(condition: "Value | bool", if_true: Operand, if_false: Operand) -> Value:
    # `==` on values is typed as bool, since Python's own object promises that.
    mask = condition if isinstance(condition, Value) else constant(boolean, condition)
    a, b = matched(if_true, if_false, lanes=mask.type.lanes)
    return Value(a.type, define(f"select {mask.typed}, {a.typed}, {b.typed}"))


def maximum(first: Operand, second: Operand) -> Value:
    """The larger; `second` if either is NaN, which makes this one instruction on x86."""
    a, b = matched(first, second)
    return select(a > b, a, b)


def minimum(first: Operand, second: Operand) -> Value:
    """The smaller; `second` if either is NaN."""
    a, b = matched(first, second)
    return select(a < b, a, b)


def clamp(x: Value, low: Operand, high: Operand) -> Value:
    """`x` within the bounds. NaN stays NaN."""
    return minimum(high, maximum(low, x))


def intrinsic(name: str, result: Type, *arguments: Value) -> Value:
    """Call one of LLVM's own functions. Kernels use primitives instead."""
    parameters = ", ".join(argument.type.ir for argument in arguments)
    current().declarations[f"declare {result.ir} @{name}({parameters})"] = None
    return Value(
        result, define(f"call {result.ir} @{name}({', '.join(a.typed for a in arguments)})")
    )


def effect(name: str, *arguments: str) -> None:
    """Call an intrinsic that returns nothing, with arguments such as "i32 0"."""
    parameters = ", ".join(argument.split()[0] for argument in arguments)
    current().declarations[f"declare void @{name}({parameters})"] = None
    emit(f"call void @{name}({', '.join(arguments)})")


def subroutine(function: Callable[..., Value], *arguments: Value) -> Value:
    """function(*arguments) as a real call. The function is traced once for each set of types."""
    trace = current()
    name = ".".join([function.__name__, *(f"{a.type.element}x{a.type.lanes}" for a in arguments)])
    if name not in trace.subroutines:
        parameters = [Value(argument.type, f"%x{i}") for i, argument in enumerate(arguments)]
        with tracing(trace.tier) as inner:
            inner.declarations, inner.subroutines = trace.declarations, trace.subroutines
            result = function(*parameters)
        header = (
            f"define internal {result.type.ir} @{name}({', '.join(p.typed for p in parameters)})"
        )
        lines = [f"{header} noinline nounwind {{", *inner.lines, f"ret {result.typed}", "}"]
        trace.declarations["\n".join(lines)], trace.subroutines[name] = None, result.type
    type = trace.subroutines[name]
    return Value(type, define(f"call {type.ir} @{name}({', '.join(a.typed for a in arguments)})"))


def square_root(x: Value) -> Value:
    return intrinsic(f"llvm.sqrt.{x.type.suffix}", x.type, x)


def clock() -> Value:
    """The processor's tick counter, which all cores share and whose rate is steady."""
    return intrinsic("llvm.readcyclecounter", i64)
