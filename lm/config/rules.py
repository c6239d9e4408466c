"""What becomes of each setting when a run is resumed, or branched.

A setting declares its rule in its type, as in `seed: Fixed[int]`. `schema.rule_of` reads it.
"""

from enum import Enum
from typing import Annotated, TypeVar

T = TypeVar("T")


class Rule(Enum):
    """Each value is the rule as the reference of settings states it."""

    INHERITED = "It cannot change, in the run or in a branch, since the weights depend on it."
    FIXED = "It cannot change in the run. A branch may change it."
    EPOCHS = "The command that resumes the run may change it. A branch keeps its parent's."
    CORPUS = "It may change in the run only if the tokens stay the same. A branch may change it."
    READING = (
        "It may change in the run only if the tokens stay the same. A branch that names other text "
        "starts from the default."
    )
    ADJUSTABLE = (
        "The command that resumes the run may change it, or take it back by leaving it out."
    )
    REMEMBERED = "The command that resumes the run may change it. Leaving it out changes nothing."
    PER_LAUNCH = "Each command sets it anew. A resumed run or a branch does not remember it."

    @property
    def is_fixed_on_resume(self) -> bool:
        return self in (Rule.INHERITED, Rule.FIXED)

    @property
    def is_fixed_in_a_branch(self) -> bool:
        return self in (Rule.INHERITED, Rule.EPOCHS)


Inherited = Annotated[T, Rule.INHERITED]
Fixed = Annotated[T, Rule.FIXED]
OfEpochs = Annotated[T, Rule.EPOCHS]
OfCorpus = Annotated[T, Rule.CORPUS]
OfReading = Annotated[T, Rule.READING]
Adjustable = Annotated[T, Rule.ADJUSTABLE]
Remembered = Annotated[T, Rule.REMEMBERED]
PerLaunch = Annotated[T, Rule.PER_LAUNCH]

# Marks a setting that may hold a path, which is shortened in whatever gets passed on.
NAMES_FILES = "names files"
Paths = Annotated[T, NAMES_FILES]
