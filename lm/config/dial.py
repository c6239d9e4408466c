"""The settings of `dial`: a depth, or an allowance of time, money, compute or tokens."""

from typing import Annotated

from pydantic import Field

from lm.config.base import (
    MAX_LAYERS,
    Section,
)
from lm.config.rules import (
    Fixed,
)


class DialConfig(Section):
    depth: Fixed[Annotated[int, Field(gt=0, le=MAX_LAYERS)] | None] = None
    """The depth from which the dial's laws give the whole run. Its flag is `--depth`."""
    minutes: Fixed[Annotated[float, Field(gt=0, le=1e6)] | None] = None
    """The time in which the command must end. It decides the length, and under the preset `dial`,
    the depth too. Its flag is `--minutes`."""
    budget: Fixed[Annotated[float, Field(gt=0, le=1e8)] | None] = None
    """The dollars to spend, which decide as the minutes that they buy would. Its flag is
    `--budget`."""
    price: Fixed[Annotated[float, Field(ge=0.001)] | None] = None
    """What all of the hardware costs an hour, for `dial.budget`. Its flag is `--price`."""
    flops: Fixed[Annotated[float, Field(gt=0, le=1e26)] | None] = None
    """The FLOPs to train with. They decide the length, and under the preset `dial`, the depth too,
    unless that is given."""
    tokens: Fixed[Annotated[int, Field(gt=0, le=10**15)] | None] = None
    """The tokens to train on. They decide the length, and the depth as `dial.flops` does."""
    fastest: Fixed[bool] = False
    """Whether the model gets the parts that no stock architecture has, so that it learns faster
    but cannot be exported. Its flag is `--fastest`."""

    @property
    def seconds(self) -> float | None:
        """That the whole command may take."""
        if self.budget and self.price:
            return 3600 * self.budget / self.price
        return 60 * self.minutes if self.minutes else None

    @property
    def chooses(self) -> bool:
        """Whether it decides any of the run's size."""
        return any((self.depth, self.minutes, self.budget, self.flops, self.tokens))
