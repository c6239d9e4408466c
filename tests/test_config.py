import pkgutil
import re

import pytest

from lm.config.presets import presets
from lm.config.rules import Rule
from lm.config.schema import Config, rule_of
from lm.errors import UserError
from lm.objectives.settings import load_config
from tests.helpers import ROOT, write


@pytest.mark.parametrize("name", presets())
def test_presets_load(name):
    assert load_config(name) != Config()


def test_overrides_take_the_type_of_their_key():
    overrides = {"train.steps": "2k", "model.bias": "true", "data.max_tokens": "1.5B"}
    config = load_config("tiny", overrides | {"model.hidden": "none", "data.column": "007"})
    assert (config.train.steps, config.model.bias, config.model.hidden) == (2000, True, None)
    assert (config.data.max_tokens, config.data.column) == (1_500_000_000, "007")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model.layer", 2, "Did you mean model.layers"),
        ("steps", 2, "train.steps"),
        ("train.steps", "0", "train.steps is 0"),
        ("optimizer.learning_rate", "nan", "optimizer.learning_rate"),
        ("model.heads", 3, r"model.width \(128\).*model.heads \(3\)"),
        ("model.kv_heads", 3, "model.kv_heads"),
        ("model.head_size", 7, "even"),
        ("train.objective", "casual", "no objective casual. Did you mean causal.*--plugin"),
    ],
)
def test_a_bad_setting_is_named(key, value, message):
    with pytest.raises(UserError, match=message):
        load_config("tiny", {key: value})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_may_build_on_a_preset(encoding):
    text = 'preset = "small"\r\n[train]\r\nsteps = 7\r\n'
    config = load_config(write("mine.toml", text.encode(encoding)))
    assert config == load_config("small", {"train.steps": 7})


def test_broken_files_and_unknown_presets():
    with pytest.raises(UserError, match=r"bad.toml.*line 2"):
        load_config(write("bad.toml", "[train]\nsteps = \n"))
    with pytest.raises(UserError, match="Did you mean tiny"):
        load_config("tinny")


def test_the_functions_beside_the_formulas_exist():
    page = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    names = re.findall(r"\| `(\w+)\.(?!py`)([\w.]+)` \|$", page, re.MULTILINE)
    assert len(names) > 10
    assert all(callable(pkgutil.resolve_name(f"lm.model.{file}:{name}")) for file, name in names)


def test_every_setting_has_one_rule_for_resuming():
    assert {rule_of(key) for key in Config().flat()} == set(Rule)
    with pytest.raises(ValueError, match=r"model\.text_limit must declare one rule"):
        rule_of("model.text_limit")  # It is no setting, and so has none.
