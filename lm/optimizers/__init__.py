"""The rules that update the blocks' matrices. A new one is an `Optimizer`, listed here."""

from lm.config.training import OptimizerConfig
from lm.optimizers.base import Optimizer
from lm.optimizers.muon import Muon
from lm.registry import Registry

OPTIMIZERS = Registry[type[Optimizer]](
    "optimizer", "optimizer.name", {"adamw": Optimizer, "muon": Muon}
)


def optimizer_of(config: OptimizerConfig) -> Optimizer:
    return OPTIMIZERS[config.name](config)
