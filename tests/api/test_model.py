import subprocess
import sys

import pytest

import lm
from tests.helpers import MODERN, ROOT, make_engine
from tests.tokenizer.test_tokenizers import BPE


@pytest.fixture(scope="module")
def model(trained_run):
    return lm.load(trained_run)


def test_generate_stream_and_sample_agree(model):
    options = {"max_tokens": 20, "temperature": 1, "seed": 3}
    first, second, *_ = model.sample(["the", "a"], num_samples=2, **options)
    assert model.generate("the", **options) == "".join(model.stream("the", **options)) == first.text
    assert (second.prompt, first.finish_reason, len(first.tokens)) == ("the", "length", 20)
    assert second.text != first.text


def test_an_empty_prompt_starts_a_document_alone_or_in_a_batch(model):
    alone = model.generate("", max_tokens=8, temperature=0)
    assert model.sample(["the cat", ""], max_tokens=8, temperature=0)[1].text == alone
    assert len(alone) == 8


def test_a_stop_string_in_the_prompt_stops_nothing(model):
    assert len(model.generate("END", max_tokens=8, temperature=0, stop="END")) == 8


def test_scores(model):
    split, joined, empty = model.score([("the ", "cat"), ("the", " cat"), ("the", "")])
    assert split == joined and joined.token_count == 4 and joined.logprob < 0 == empty.logprob
    with pytest.raises(lm.UserError, match="list of pairs"):
        model.score(("ab", "cd"))


def test_notes_on_a_last_space_and_a_full_context(capsys):
    engine = make_engine(MODERN.model_copy(update={"vocab_size": BPE.vocab_size}), tokenizer=BPE)
    lm.Model("bpe", engine).stream("the", max_tokens=5)
    assert capsys.readouterr().err == ""
    lm.Model("bpe", engine).stream("the ", max_tokens=99)
    err = capsys.readouterr().err
    assert "changes tokenization" in err and "last 32 are kept" in err


def test_importing_lm_and_its_commands_loads_nothing_heavy():
    code = "import sys, lm.cli; print({'jax', 'numpy', 'pydantic', 'datasets'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"


def test_the_public_names_exist_and_are_documented():
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert all(getattr(lm, name).__doc__ and f"lm.{name}" in page for name in lm.__all__)
