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
from lm.errors import UserError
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
    if run and run.has_begun() and len(run.config().data.sources) == len(config.data.sources):
        return {}
    return _apart(config.data, _plain_text(config))


def for_a_branch(base: RunFolder, asked: Mapping[str, Any], is_resuming: bool) -> dict[str, Any]:
    """`asked`, with its --data divided into examples and text. `base` has the other settings."""
    stored = base.config()
    before = stored.data
    if "data.text" in asked or (is_resuming and not before.text):
        return dict(asked)
    if "data.sources" not in asked:
        _check_weights_are_the_examples(stored, asked)
        return dict(asked)

    of_data = {key: value for key, value in asked.items() if key.startswith("data.")}
    undivided = {"data.weights": (), **of_data, "data.text": (), "data.text_weights": ()}
    if "data.text_weights" in asked:  # Then data.weights is of the examples alone.
        undivided["data.weights"] = ()
    config = stored.changed(undivided)
    text = _plain_text(config)
    outdated: dict[str, Any] = {}
    if len(text) != len(before.text):  # Then the stored weights say nothing about these sources.
        outdated = {"data.text": (), "data.weights": (), "data.text_weights": ()}
    return {**outdated, **asked, **_apart(config.data, text)}


def _check_weights_are_the_examples(stored: Config, asked: Mapping[str, Any]) -> None:
    """The run does not record the order in which its command named examples and text."""
    if not stored.data.text or "data.weights" not in asked:
        return
    alone = {"data.weights": asked["data.weights"], "data.text": (), "data.text_weights": ()}
    data = stored.changed(alone).data
    if len(data.weights) > len(data.training):
        raise UserError(
            f"data.weights does not say which number is for {', '.join(stored.data.text)}, the "
            "text that is mixed in. Give every --data again, in the order of the weights, or "
            "give the examples' as data.weights and the text's as data.text_weights."
        )


def _plain_text(config: Config) -> list[str]:
    wanted = objective_of(config).example_format
    return text_beside_examples(wanted) if wanted.takes_text else []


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
