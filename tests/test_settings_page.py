"""docs/settings.md says what the schema and the presets say."""

import pytest

from docs import generate_settings
from lm.config.schema import Config
from lm.config.training import TrainConfig


def test_the_page_is_up_to_date():
    is_current = generate_settings.PAGE.read_text("utf-8") == generate_settings.page()
    assert is_current, "docs/settings.md is stale. Run `make docs`."


def test_every_setting_has_a_description():
    for name, section in Config():
        meanings = generate_settings.descriptions(type(section))
        lacking = [key for key in section.model_dump() if not meanings.get(key, "").endswith(".")]
        assert not lacking, f"Each of these in {name} needs a docstring under its field."


def test_a_setting_with_no_description_stops_the_generator(monkeypatch):
    monkeypatch.setattr(generate_settings, "descriptions", lambda section: {})
    with pytest.raises(ValueError, match="needs a docstring"):
        generate_settings.page()


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("predicted_share", "a number (above 0 and below 1)"),
        ("sequence_length", "a whole number (at least 2), or unset"),
        ("precision", "`auto`, `float32` or `bfloat16`"),
        ("remat", "`true` or `false`, or unset"),
    ],
)
def test_allowed_values_are_put_in_words(key, words):
    assert generate_settings.allowed(TrainConfig.model_json_schema()["properties"][key]) == words
