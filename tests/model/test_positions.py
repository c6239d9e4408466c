"""Scaled rotary positions. `tests/parity/test_imports.py` compares logits with Transformers."""

import numpy as np
import pytest

from lm.config.schema import Config
from lm.errors import UserError
from lm.model.positions import rotary_frequencies

PLAIN = np.array([1, 0.1, 0.01, 0.001])  # In 1,000 tokens they make 159, 16, 1.6 and 0.16 turns.
STRETCH = {"rope_factor": 4, "rope_original_context": 1000}


def model(**settings):
    settings = {"positions": "rotary", "head_size": 8} | settings
    return Config().changed({f"model.{key}": value for key, value in settings.items()}).model


@pytest.mark.parametrize(
    ("settings", "kept", "attention_factor"),
    [
        ({}, [1, 1, 1, 1], 1),
        ({"rope_scaling": "linear", "rope_factor": 4}, [0, 0, 0, 0], 1),
        ({"rope_scaling": "llama3", **STRETCH}, [1, 1, (1.59155 - 1) / 3, 0], 1),
        ({"rope_scaling": "yarn", **STRETCH}, [1, 2 / 3, 1 / 3, 0], 1.13863),
    ],
)
def test_each_pair_keeps_its_share_of_its_speed(settings, kept, attention_factor):
    frequencies, factor = rotary_frequencies(model(**settings))
    np.testing.assert_allclose(frequencies, PLAIN * (0.25 + 0.75 * np.array(kept)), rtol=1e-5)
    assert factor == pytest.approx(attention_factor, rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rope_factor": 4}, "rope_factor has no effect"),
        ({"rope_scaling": "linear", "positions": "learned"}, "needs model.positions=rotary"),
        ({"rope_scaling": "yarn"}, "needs model.rope_original_context"),
        ({"rope_scaling": "yarn", "rope_beta_slow": 99, **STRETCH}, "rope_beta_fast is below"),
        ({"rope_scaling": "yarn", "rope_theta": 1, **STRETCH}, "rope_theta above 1"),
        ({"rope_scaling": "llama3", "rope_low_freq_factor": 9, **STRETCH}, "high_freq_factor"),
    ],
)
def test_settings_that_cannot_work_together_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        model(**settings)
