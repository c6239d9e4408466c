"""What a model is trained to do, a file each. A new loss is an `Objective`, listed here."""

from lm.objectives.base import Objective
from lm.objectives.causal import Causal

OBJECTIVES: dict[str, type[Objective]] = {"causal": Causal}  # by `train.objective`
