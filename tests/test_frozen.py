"""`Frozen` behaves as `@dataclass(frozen=True)` does."""

import copy
import pickle
from dataclasses import KW_ONLY, FrozenInstanceError, asdict, dataclass, field, replace
from functools import cached_property
from itertools import combinations, product

import pytest

from llathe.frozen import Frozen


def define(base, decorate):
    @decorate
    class Parent(base):
        a: int
        b: int = 2

    @decorate
    class Child(Parent):
        c: tuple = field(default_factory=tuple, repr=False)
        _: KW_ONLY
        d: int = field(default=4, compare=False)

        def __post_init__(self):
            if self.a == self.b:
                raise ValueError

    return Parent, Child


OURS, THEIRS = define(Frozen, lambda kind: kind), define(object, dataclass(frozen=True))
CALLS = [
    (ordered, dict.fromkeys(names, 2))
    for count in range(5)
    for ordered in [(1, 3, 5, 7)[:count]]
    for size in range(4)
    for names in combinations("abcde", size)
]


def outcomes(kinds):
    for kind, (ordered, named) in product(kinds, CALLS):
        try:
            yield kind(*ordered, **named)
        except (TypeError, ValueError) as error:
            yield type(error)


def test_the_same_calls_are_refused_and_the_rest_give_the_same_values():
    for ours, theirs in zip(outcomes(OURS), outcomes(THEIRS), strict=True):
        if isinstance(theirs, type):
            assert ours is theirs
        else:
            assert repr(ours) == repr(theirs)
            assert list(vars(ours).items()) == list(vars(theirs).items())
            assert asdict(replace(ours, b=9)) == asdict(replace(theirs, b=9))


def test_the_same_values_are_equal_and_hash_alike():
    both = list(zip(outcomes(OURS), outcomes(THEIRS), strict=True))
    for (ours, theirs), (our_other, their_other) in combinations(both, 2):
        assert (ours == our_other) == (theirs == their_other)
    assert len({ours for ours, _ in both}) == len({theirs for _, theirs in both})


class Page(Frozen, eq=False):
    tokens: list = field(default_factory=list)

    @cached_property
    def doubled(self):
        return 2 * self.tokens


def test_identity_is_inherited_and_defaults_are_not_shared():
    class Window(Page):
        size: int = 0

    first, second = Window(), Window()
    assert first == first and first != second and len({first, second}) == 2
    assert first.tokens is not second.tokens


def test_nothing_can_be_changed_but_it_can_be_cached_and_copied():
    page = Page([1])
    with pytest.raises(FrozenInstanceError):
        page.tokens = []
    with pytest.raises(FrozenInstanceError):
        del page.tokens
    assert page.doubled is page.doubled
    assert pickle.loads(pickle.dumps(page)).tokens == copy.deepcopy(page).tokens == [1]
