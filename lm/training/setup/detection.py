"""With --init and no word on how to read the data, examples are put as the model takes them.

That is through the templates that it was tuned with, or else as conversations. Sources of
plain text beside them are mixed in.
"""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from lm.config.data import DataConfig
from lm.config.presets import read_config
from lm.config.schema import Config
from lm.data.mixture import check_weights
from lm.data.names import label
from lm.data.sniffing import holds_examples, text_beside_examples
from lm.exchange.models import StoredModel
from lm.objectives import objective_of
from lm.objectives.settings import objective_after
from lm.runs.folder import RunFolder

_CHOSEN = ("data.prompt", "data.answer", "data.answers_only")
_HOW_TO_READ = (*_CHOSEN, "data.pairs", "data.label", "data.template", "data.split_on")


def is_left_open(config: Config, asked: Collection[str]) -> bool:
    """`asked` has the keys that the user set."""
    has_a_start = bool(config.train.init and config.data.sources)
    is_told = any(key in asked for key in _HOW_TO_READ)
    return has_a_start and not is_told and objective_of(config).detects_examples


def chosen_for(run: RunFolder) -> dict[str, Any]:
    """A run that has begun is not judged again, since its text and its start may be gone."""
    settings, asked = run.config().flat(), run.record().request.keys
    return {key: settings[key] for key in _CHOSEN if key in asked}


def choose(config: Config, origin: StoredModel, is_preset_named: bool) -> dict[str, Any]:
    """The settings that read the data as examples, or none if it is plain text."""
    # A preset for text reads chats as text, unless the model has a way of its own to put them.
    may_chat = bool(origin.tokenizer.chat_template) or not is_preset_named
    formats = objective_after(config, origin.config).readings_to_try(origin.template, may_chat)
    for settings in formats:
        wanted = objective_of(config.changed(settings)).example_format
        if holds_examples(wanted) or (wanted.takes_text and text_beside_examples(wanted)):
            return settings
    return {}


def text_apart(
    preset: str | Path, asked: Mapping[str, Any], run: RunFolder | None
) -> dict[str, Any]:
    """The settings that move the sources of plain text out from among those of examples."""
    config = read_config(preset, asked)
    if not config.train.init or config.data.text:
        return {}
    if run and run.has_begun() and not run.config().data.text:
        return {}
    wanted = objective_of(config).example_format
    return _apart(config.data, text_beside_examples(wanted) if wanted.takes_text else [])


def as_mixed_in(run: RunFolder, asked: Mapping[str, Any]) -> dict[str, Any]:
    """For a branch of a run that mixes text in: --data and data.weights are read as they were."""
    stored = run.config()
    if not stored.data.text or "data.text" in asked:
        return dict(asked)
    before = stored.data
    whole = {"data.sources": (*before.sources, *before.text), "data.weights": ()}
    whole |= {"data.text": (), "data.text_weights": ()}
    given = {key: asked[key] for key in ("data.sources", "data.weights") if key in asked}
    config = stored.changed(whole | given)
    if "data.sources" in given:
        text = text_beside_examples(objective_of(config).example_format)
        return {**asked, "data.text": (), "data.text_weights": (), **_apart(config.data, text)}
    if len(config.data.weights) != len(config.data.training):
        return dict(asked)
    apart = _apart(config.data, before.text)
    return {**asked, **{key: apart[key] for key in ("data.weights", "data.text_weights")}}


def _apart(data: DataConfig, text: Sequence[str]) -> dict[str, Any]:
    if not text:
        return {}
    check_weights(data.weights, [label(name) for name in data.training])
    own = [name for name in data.sources if name not in text]
    settings: dict[str, Any] = {"data.sources": own, "data.text": list(text)}
    if data.weights:
        pairs = list(zip(data.training, data.weights, strict=True))
        settings["data.weights"] = [weight for name, weight in pairs if name not in text]
        settings["data.text_weights"] = [weight for name, weight in pairs if name in text]
    return settings
