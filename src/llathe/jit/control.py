"""Control flow at run time. Python's own `for` and `if` act while tracing, and so unroll."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from llathe.jit.memory import Variable
from llathe.jit.trace import current, emit
from llathe.jit.types import boolean
from llathe.jit.values import Index, Value, as_value

Condition = Value | bool


def _branch(condition: Condition, if_true: str, if_false: str) -> None:
    emit(f"br {as_value(condition, boolean).typed}, label %{if_true}, label %{if_false}")
    emit(f"{if_true}:")


def _jump(target: str, *, then_begin: str) -> None:
    emit(f"br label %{target}")
    emit(f"{then_begin}:")


@contextmanager
def when(condition: Condition) -> Iterator[None]:
    """`if` at run time: the body of `with when(condition):` runs only if it holds."""
    body, after = current().fresh("then"), current().fresh("after")
    _branch(condition, body, after)
    yield
    _jump(after, then_begin=after)


@contextmanager
def repeat() -> Iterator[Callable[[Condition], None]]:
    """An endless loop: `with repeat() as go_on_while:` leaves where `go_on_while(c)` is false."""
    head, after = current().fresh("loop"), current().fresh("after")
    _jump(head, then_begin=head)
    yield lambda condition: _branch(condition, current().fresh("body"), after)
    _jump(head, then_begin=after)


def loop(first: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Value]:
    """`range` at run time. The body is traced once, so it must not `break` or `return`."""
    if stop is None:
        first, stop = 0, first
    index = Variable(first)
    with repeat() as go_on_while:
        go_on_while(index.value < stop)
        yield index.value
        index.value += step


def spans(total: int, lanes: int) -> Iterator[tuple[Index, int]]:
    """(offset, lanes) over `total` elements: a loop of whole vectors, then one of what is left."""
    whole = total - total % lanes
    if whole:
        for offset in loop(0, whole, lanes):
            yield offset, lanes
    if whole < total:
        yield whole, total - whole


def tiles(total: Value, sizes: Sequence[int]) -> Iterator[tuple[Value, int]]:
    """(offset, size) over `total` elements, with the body traced once for each of `sizes`.

    The fewest tiles, as even as can be: with sizes up to 6, seven is 4 + 3 and not 6 + 1, whose
    second tile would leave most of the processor idle. `sizes` must hold each size that results.
    """
    offset, left = Variable(0), Variable((total + max(sizes) - 1) // max(sizes))
    for size in sorted(sizes, reverse=True):
        with repeat() as go_on_while:
            go_on_while(total - offset.value > left.value * (size - 1))
            yield offset.value, size
            offset.value += size
            left.value -= 1
