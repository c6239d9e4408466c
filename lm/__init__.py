"""Pretrain a GPT-style language model in JAX, sample from it, and measure it zero-shot.

The names listed here are the public API. Everything in a submodule is internal.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from lm.api.attention import AttentionMaps as AttentionMaps
    from lm.api.attention import TranslationMaps as TranslationMaps
    from lm.api.attention import attention as attention
    from lm.api.classifying import classify as classify
    from lm.api.comparing import compare as compare
    from lm.api.evaluation import evaluate as evaluate
    from lm.api.export import export as export
    from lm.api.filling import fill as fill
    from lm.api.inspection import inspect as inspect
    from lm.api.model import Model as Model
    from lm.api.model import load as load
    from lm.api.planning import Plan as Plan
    from lm.api.planning import plan as plan
    from lm.api.report import report as report
    from lm.api.scoring import score as score
    from lm.api.sweeping import Sweep as Sweep
    from lm.api.sweeping import sweep as sweep
    from lm.api.training import Run as Run
    from lm.api.training import train as train
    from lm.errors import UserError as UserError
    from lm.inference.loaded import Sample as Sample
    from lm.inference.requests import Score as Score
    from lm.runtime.tuning import tune_process as tune_process

_HOMES = {
    "lm.api.attention": ["AttentionMaps", "TranslationMaps", "attention"],
    "lm.api.classifying": ["classify"],
    "lm.api.comparing": ["compare"],
    "lm.api.evaluation": ["evaluate"],
    "lm.api.export": ["export"],
    "lm.api.filling": ["fill"],
    "lm.api.inspection": ["inspect"],
    "lm.api.model": ["Model", "load"],
    "lm.api.planning": ["Plan", "plan"],
    "lm.api.report": ["report"],
    "lm.api.scoring": ["score"],
    "lm.api.sweeping": ["Sweep", "sweep"],
    "lm.api.training": ["Run", "train"],
    "lm.errors": ["UserError"],
    "lm.inference.loaded": ["Sample"],
    "lm.inference.requests": ["Score"],
    "lm.runtime.tuning": ["tune_process"],
}
__all__ = sorted(name for names in _HOMES.values() for name in names)


def __getattr__(name: str) -> object:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(_import_module(module), name)
    raise AttributeError(f"module 'lm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
