"""What a model is trained to do, a file each. A new loss is an `Objective`, listed here."""

from lm.objectives.base import Objective
from lm.objectives.causal import Causal
from lm.objectives.classify import Classify
from lm.objectives.masked import Masked
from lm.objectives.permutation import Permutation
from lm.objectives.seq2seq import Seq2Seq

OBJECTIVES: dict[str, type[Objective]] = {  # by `train.objective`
    "causal": Causal,
    "seq2seq": Seq2Seq,
    "masked": Masked,
    "permutation": Permutation,
    "classify": Classify,
}
