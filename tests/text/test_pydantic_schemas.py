"""Random pydantic models: each one's schema is taken, and pydantic accepts every answer."""

import datetime
import enum
import ipaddress
import pathlib
import random
import uuid
from itertools import count
from typing import Annotated, Any, Literal, Union

import numpy as np
import pydantic
import pytest
from pydantic import Field
from support.masks import CONSTRAINTS, walk

Colour = enum.Enum("Colour", {"red": "red", "green": "grün", "quote": 'a "b"'})
Level = enum.IntEnum("Level", {"low": -1, "high": 2**40})


class Tree(pydantic.BaseModel):
    leaf: bool
    branch: "Tree | None" = None


# Decimal and HttpUrl are not here, since their schemas allow strings that they refuse.
HASHABLE = [
    int, float, str, bool, bytes, Colour, Level, Literal["a", 1, None], pathlib.Path,
    uuid.UUID, pydantic.UUID1, pydantic.UUID4, datetime.date, datetime.time, datetime.datetime,
    pydantic.AwareDatetime, ipaddress.IPv4Address, ipaddress.IPv6Address, pydantic.PositiveInt,
    pydantic.NegativeFloat, pydantic.SecretStr,
    Annotated[int, Field(ge=-(2**63), le=2**63 - 1)],
    Annotated[int, Field(gt=3, lt=500, multiple_of=7)],
    Annotated[float, Field(ge=-3.4028235e38, le=3.4028235e38)],
    Annotated[float, Field(gt=0, le=0.5)],
    Annotated[str, Field(min_length=2, max_length=5)],
    Annotated[str, Field(pattern=r"^[A-Z]{2}-\d+$", max_length=8)],
    Annotated[str, Field(pattern=r"^\b[a-z]{2,4}\b$")],
]  # fmt: skip
KEYS = [str, Colour, Literal["x", "y"], uuid.UUID, Annotated[str, Field(max_length=3)]]


def random_model(seed):
    generator, numbers = random.Random(seed), count()
    choose = generator.choice

    def model(depth, **fields):
        for number in range(generator.randint(1, 4)):
            name, default = f"field{number}", choose([..., ..., None])
            alias = choose([None, None, f"ü/{name}"])
            fields[name] = (annotation(depth), Field(default, alias=alias, description="A field."))
        config = pydantic.ConfigDict(extra=choose(["ignore", "forbid", "allow"]))
        return pydantic.create_model(f"Model{next(numbers)}", __config__=config, **fields)

    def tagged(depth):
        tags = choose([("cat", "dog"), (1, 2, 3)])
        models = tuple(model(depth, tag=(Literal[tag], choose([..., tag]))) for tag in tags)
        return Annotated[Union[models], Field(discriminator="tag")]  # noqa: UP007

    def annotation(depth):
        if depth == 0 or generator.random() < 0.3:
            return choose([*HASHABLE, Tree, Any])
        return choose(
            [
                model,
                tagged,
                lambda n: list[annotation(n)],
                lambda n: Annotated[list[annotation(n)], Field(min_length=1, max_length=3)],
                lambda n: choose([set, frozenset])[choose(HASHABLE)],
                lambda n: tuple[annotation(n), annotation(n)],
                lambda n: dict[choose(KEYS), annotation(n)],
                lambda n: Union[annotation(n), choose([None, annotation(n)])],  # noqa: UP007
            ]
        )(depth - 1)

    return model(depth=3)


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.exhaustive] * (n >= 3)) for n in range(200)]
)
def test_every_finished_answer_validates(seed):
    model, generator = random_model(seed), np.random.default_rng(seed)
    constraint = CONSTRAINTS.compile(model.model_json_schema())
    answers = [text for _ in range(5) if (text := walk(constraint, generator))]
    assert answers
    for text in answers:
        model.model_validate_json(text)
