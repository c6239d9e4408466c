"""The check in `make lint` finds each way to ask about the family, and nothing else."""

import runpy

import pytest

from tests.helpers import ROOT, write

find = runpy.run_path(str(ROOT / ".ci/family_conditions.py"))["find"]


@pytest.mark.parametrize(
    ("code", "count"),
    [
        ("if model.encoder_layers: pass", 1),
        ("x = a if config.train.objective == 'masked' else b", 1),
        ("x = 2 * (model.family != 'causal')", 1),
        ("x = [s for s in stores if s.marks and s.labels]", 1),
        ("x = isinstance(model, EncoderDecoder)", 1),
        ("x = kind_of(model) is MASKED", 1),
        ("if (found := store.template): pass", 1),
        ("x = mask.causal != model.is_causal", 1),
        ("x = a if asked.get('data.label') else b", 1),
        ("x = marks == ANSWER", 0),
        ("x = len(model.labels)", 0),
        ("x = BY_KIND[kind_of(model)]", 0),
    ],
)
def test_what_counts(tmp_path, code, count):
    write("lm/objectives/owner.py", code)
    write("lm/other.py", code)
    assert len(find(tmp_path / "lm")) == count
