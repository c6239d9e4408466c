"""What a model is trained to do, a file each. A new loss is an `Objective`, listed here."""

from lm.config.schema import Config
from lm.objectives.base import Objective
from lm.objectives.causal import Causal
from lm.objectives.classify import Classify
from lm.objectives.masked import Masked
from lm.objectives.permutation import Permutation
from lm.objectives.seq2seq import Seq2Seq
from lm.registry import Registry

OBJECTIVES = Registry[type[Objective]](
    "objective",
    "train.objective",
    {
        "causal": Causal,
        "seq2seq": Seq2Seq,
        "masked": Masked,
        "permutation": Permutation,
        "classify": Classify,
    },
)


def objective_of(config: Config) -> Objective:
    return OBJECTIVES[config.train.objective](config)
