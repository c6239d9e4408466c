"""Saying which optional packages a feature lacks, before it starts any work."""

from importlib.util import find_spec

from lm.errors import UserError


def require_scale(feature: str, *modules: str) -> None:
    """`feature` begins the message, as in "--dedupe" or "A bucket"."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise UserError(
            f"{feature} needs the scale extra, and {missing[0]} is not installed. In lm's "
            "checkout, run: make install EXTRAS=scale"
        )
