import re
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

import lm
from lm import registry
from lm.config.model import ModelConfig
from lm.inference.mapped_texts import Expectations, check_length
from lm.inference.maps import AttentionMap, TextMaps
from lm.reports.attention import draw_attention
from lm.tokenizer.bpe import byte_tokenizer
from lm.tokenizer.labels import label, labels
from tests import reference, test_plugins
from tests.helpers import BERT, MODERN, TRANSLATOR, as_model, make_engine, random_parameters, write

forget = test_plugins.forget  # a fixture

NEAR = """
from lm import plugin

@plugin.mask("near")
class Near(plugin.MaskRule):
    def sees(self, query, key):
        return abs(query - key) < 3
"""
TEXT = "</script>$a$ 日"


@pytest.mark.parametrize("similarity", ["scaled_dot", "additive"])
def test_weights_surprise_and_predictions_follow_the_formulas(similarity):
    config = MODERN.model_copy(update={"similarity": similarity})
    maps, parameters, expected = lm.attention(model(config), TEXT), random_parameters(config), []
    logits = reference.logits(config, parameters, list(TEXT.encode()), expected)
    np.testing.assert_allclose(maps.weights, np.reshape(expected, (2, 4, 16, 16)), atol=1e-5)
    bits = -reference.logprobs(config, parameters, maps.ids) / np.log(2)
    assert maps.surprise[0] is None and maps.surprise[1:] == pytest.approx(bits, abs=1e-3)
    best = [label(byte_tokenizer().tokens[i]) for i in logits.argmax(axis=1)]
    assert [row[0][0] for row in maps.predictions] == best


@pytest.mark.slow
@pytest.mark.parametrize("config", [MODERN, BERT, TRANSLATOR], ids=["causal", "bert", "translator"])
def test_a_models_own_mask_holds_in_its_maps(config):
    registry.load_plugin(str(write("near.py", NEAR)))
    options = {"target": "abcdefg"} if config is TRANSLATOR else {}
    maps = lm.attention(model(config.model_copy(update={"mask": "near"})), "abcdefgh", **options)
    for weights in (maps.weights, getattr(maps, "encoder_weights", maps.weights)):
        rows, columns = np.indices(weights.shape[2:])
        assert not weights[..., abs(rows - columns) >= 3].any()
        assert weights[..., rows - columns == 2].all()
        np.testing.assert_allclose(weights.sum(axis=-1), 1, atol=1e-5)


def model(config=MODERN):
    return as_model("<i>mine", make_engine(config))


def test_a_page_stands_alone_and_a_figure_is_an_image():
    lm.attention(model(), TEXT, out="new/maps.HTML")
    page = Path("new/maps.HTML").read_text("utf-8")
    assert not re.search(r"src=|href=|https?:|<i>", page) and "&lt;i&gt;mine" in page
    lm.attention(model(), TEXT, out="maps.png", layer=1, head=3)
    assert imread("maps.png").std() > 0.05


def test_a_long_texts_figure_labels_some_of_its_tokens():
    tokens = [f"t{n}" for n in range(130)]
    own = AttentionMap(tokens, tokens, np.ones((1, 1, 130, 130)))
    maps = TextMaps("m", "", [0] * 130, {"self": own}, Expectations([None] * 130, []))
    large = draw_attention(maps, 0, 0).axes[1]
    for ticks in (large.get_xticklabels(), large.get_yticklabels()):
        assert [tick.get_text() for tick in ticks] == tokens[::3]
    assert list(large.get_yticks()) == list(range(0, 130, 3))


def test_a_checkpoint_is_named_by_its_run_and_step(trained_run):
    assert lm.attention(trained_run / "checkpoints/20", "a").model == "mine@20"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a \n", ["a", "␣", "↵"]),
        ("日", ["日 1/3", "日 2/3", "日 3/3"]),
        ("\u0301", ["◌\u0301 1/2", "◌\u0301 2/2"]),
        ("\x1b\u202e", ["⟨U+001B⟩", *(f"⟨U+202E⟩ {n}/3" for n in (1, 2, 3))]),
    ],
)
def test_every_token_has_a_visible_label(text, expected):
    assert labels(byte_tokenizer(), list(text.encode())) == expected


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "not empty"),
        ("a" * 65, {}, "65 tokens.*at most 64, its context"),
        ("a", {"layer": 2}, "no layer 2: the model has 2"),
        ("a", {"head": -1}, "no head -1"),
    ],
)
def test_refusals_write_nothing(text, options, message):
    with pytest.raises(lm.UserError, match=message):
        lm.attention(model(), text, out="maps.html", **options)
    assert not Path("maps.html").exists()


@pytest.mark.parametrize(("layers", "heads", "most"), [(12, 12, 256), (48, 25, 182)])
def test_the_stated_lengths(layers, heads, most):
    config = ModelConfig(layers=layers, heads=heads, width=64 * heads)
    check_length(most, config)
    with pytest.raises(lm.UserError, match=f"at most {most}"):
        check_length(most + 1, config)
