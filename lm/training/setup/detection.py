"""With --init and no word on how to read the data, examples are put as the model takes them.

That is through the templates that it was tuned with, or else as conversations.
"""

from collections.abc import Collection
from typing import Any

from lm.config.schema import Config
from lm.data.sniffing import holds_examples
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
        if holds_examples(objective_of(config.changed(settings)).example_format):
            return settings
    return {}
