"""What a command asks of the dial. `choosing.py` later decides what that comes to."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lm.config.dial import DialConfig
from lm.config.presets import DIAL, own_settings, presets, request_for
from lm.config.rules import Rule
from lm.config.schema import Config, Request, rule_of, typed_value
from lm.errors import UserError
from lm.objectives.settings import is_pretraining, load_config
from lm.planning import laws
from lm.runs.folder import RunFolder
from lm.runtime.machine import has_accelerator

WEB_TEXT = "hf:HuggingFaceFW/fineweb-edu"
WEB_SUBSETS = {"sample-10BT": 9e9, "sample-100BT": 9e10, "sample-350BT": 3e11, "default": math.inf}
_FLAGS = ("dial.depth", "dial.minutes", "dial.budget", "dial.price", "dial.fastest")
_LENGTHS = (
    "dial.minutes",
    "dial.budget",
    "dial.flops",
    "dial.tokens",
    "train.steps",
    "train.epochs",
)


def dial_settings(
    depth: int | None,
    minutes: float | None,
    budget: float | None,
    price: float | None,
    fastest: bool,
) -> dict[str, Any]:
    """The flags as settings. The price is one only beside a budget."""
    for flag, value in (("--depth", depth), ("--minutes", minutes), ("--budget", budget)):
        if value is not None and not 0 < value < math.inf:
            raise UserError(f"{flag} must be a number above 0, not {value:g}.")
    if budget is not None and price is not None and not 0 < price < math.inf:
        raise UserError(f"--budget needs a --price above 0, in dollars an hour, not {price:g}.")
    values = depth, minutes, budget, None if budget is None else price, fastest or None
    return {key: value for key, value in zip(_FLAGS, values, strict=True) if value is not None}


def refuse_dial(preset: str | Path | None, asked: Mapping[str, Any], flag: str) -> None:
    """For a run that starts from other weights, by `flag`."""
    named = [key for key in _given(preset, asked) if key.startswith("dial.")]
    if named or (flag == "--init" and names_the_dial(preset)):
        raise UserError(
            f"{_spelled(named[0]) if named else 'The dial'} is for a new model, and {flag} starts "
            "from one that has its shape already. Give the length as train.steps."
        )


def load_with_dial(preset: str | Path, asked: Mapping[str, Any], is_rented: bool) -> Config:
    """The settings, in which those that the dial has yet to choose have stand-ins."""
    given = _given(preset, asked)
    is_dial = names_the_dial(preset)
    if is_dial:
        # The preset has no shape of its own, against which the user's part of one could be checked.
        typed = {key: typed_value(key, value) for key, value in given.items()}
        asked = laws.shape(typed.get("dial.depth") or 1, typed) | given
        if is_rented or has_accelerator():
            asked = {"data.sources": [web_text(0)]} | asked
        preset = DIAL
    config = load_config(preset, asked)
    _check(config, given, is_dial)
    if not config.dial.fastest:
        return config
    return config.changed({key: value for key, value in laws.FASTEST.items() if key not in given})


def names_the_dial(preset: str | Path | None) -> bool:
    """Whether it is that preset, or a file that builds on it."""
    return preset is not None and _is_there(preset) and request_for(preset, {}).preset == DIAL


def web_text(tokens: float) -> str:
    """The smallest part of it that has so many."""
    return f"{WEB_TEXT}:{next(name for name, most in WEB_SUBSETS.items() if tokens <= most)}"


def folder_stem(preset: str | Path, dial: DialConfig) -> str:
    """As in `depth4`, `10min` and `small-5min-fastest`."""
    forms = {
        "depth": "depth{}",
        "minutes": "{:g}min",
        "budget": "{:g}usd",
        "flops": "{:g}flops",
        "tokens": "{}tokens",
        "fastest": "fastest",
    }
    choice = [form.format(value) for key, form in forms.items() if (value := getattr(dial, key))]
    named = [] if choice and str(preset) == DIAL else [Path(preset).stem]
    return "-".join([*named, *choice]).replace("e+", "e")


def as_stored(
    run: RunFolder, preset: str | Path, asked: Mapping[str, Any], config: Config
) -> Config:
    """For resuming. No law is asked again, so the run keeps all that the command does not set."""
    stored = run.config()
    if stored.dial != config.dial:
        raise UserError(
            f"{run.path} was begun with {describe_dial(stored.dial)}, and this command has "
            f"{describe_dial(config.dial)}. That choice is made once. Repeat the first command to "
            "resume the run, go on from one of its checkpoints with --branch, or start a new run "
            "with another --out."
        )
    if not config.dial.chooses or run.record().request.preset != request_for(preset, {}).preset:
        return config
    anew = {key: value for key, value in config.flat().items() if rule_of(key) is Rule.PER_LAUNCH}
    return stored.changed(anew | _given(preset, asked))


def chosen_keys(config: Config, request: Request) -> set[str]:
    """The settings that the dial decides for a run, and not its user."""
    if not config.dial.chooses:
        return set()
    keys = {"train.steps", "data.max_tokens"}
    if config.dial.seconds:
        keys.add("train.final_eval_tokens")
    if request.preset == DIAL:
        shape = laws.shape(1, {})
        keys |= {*shape, *laws.training(1, shape, 1, {}), "model.vocab_size"}
    return keys - set(request.keys)


def describe_dial(dial: DialConfig) -> str:
    """As it would be typed."""
    words = []
    for name, value in dial.model_dump(exclude_defaults=True).items():
        key = f"dial.{name}"
        joint = " " if key in _FLAGS else "="
        words.append(_spelled(key) if value is True else f"{_spelled(key)}{joint}{value:g}")
    return " ".join(words) or "no --depth, --minutes, --budget or --fastest"


def _given(preset: str | Path | None, asked: Mapping[str, Any]) -> dict[str, Any]:
    """By the command, or by the user's own file."""
    return {**(own_settings(preset) if preset and _is_there(preset) else {}), **asked}


def _is_there(preset: str | Path) -> bool:
    """Loading one that is not gives the best advice."""
    return str(preset) in presets() or Path(preset).expanduser().is_file()


def _spelled(key: str) -> str:
    return key.replace("dial.", "--") if key in _FLAGS else key


def _check(config: Config, given: Mapping[str, Any], is_dial: bool) -> None:
    dial, flat = config.dial, config.flat()
    if config.train.init is not None and (is_dial or dial != DialConfig()):
        refuse_dial(DIAL, given, "--init")
    lengths = [_spelled(key) for key in _LENGTHS if key in given and flat[key]]
    if len(lengths) > 1 and dial.chooses:
        raise UserError(f"{lengths[0]} and {lengths[1]} each decide the run's length. Give one.")
    if dial.budget and not dial.price:
        raise UserError("--budget needs --price, which is what all of the hardware costs an hour.")
    if dial.price and not dial.budget:
        raise UserError("dial.price is for dial.budget. For the cost of a plan, give --price.")
    if dial.depth and not is_dial:
        raise UserError(
            f"--depth gives the whole run, so it takes no preset but {DIAL}. Leave out one of the "
            f'two, or in a file of settings, write preset = "{DIAL}".'
        )
    if dial.depth and dial.seconds:
        raise UserError(
            f"{lengths[0]} chooses the depth, so leave out --depth. To give that time to a depth "
            f"of your choice, set model.layers={dial.depth}."
        )
    if is_dial and not dial.chooses:
        raise UserError(f"The preset {DIAL} needs --depth, --minutes or --budget.")
    if (is_dial or dial.fastest) and not is_pretraining(config):
        what = "The dial's laws are" if is_dial else "--fastest is"
        raise UserError(
            f"{what} for models that continue text, and not for train.objective="
            f"{config.train.objective}. Name a preset for that objective, which can take --minutes."
        )
    if dial.fastest and (config.model.positions, config.model.norm) != ("rotary", "rms"):
        raise UserError(
            "--fastest adds to the modern layout, which has rotary positions and RMSNorm. Use it "
            "with --depth, --minutes or --budget alone, or with tiny, small or fast-124m."
        )
