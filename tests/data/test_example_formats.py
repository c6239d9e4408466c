"""Which format some options choose, and which options each one refuses."""

import pytest

import lm
from lm.config.data import DataConfig
from lm.data.formats.answers import Answers
from lm.data.formats.choosing import format_for
from lm.data.formats.labels import Labels
from lm.data.formats.pairs import Pairs
from lm.data.formats.text import Text

TEMPLATES = {"prompt": "{q}\n", "answer": "{a}"}
LABELLED = {"column": "text", "label": "mood"}


@pytest.mark.parametrize(
    ("options", "seq2seq", "expected"),
    [
        ({"column": "text"}, False, Text),
        (TEMPLATES, False, Answers),
        ({"answers_only": True, "column": "chosen"}, False, Answers),
        ({"pairs": ("a.fr", "a.en"), "prompt": "{source} = "}, False, Answers),
        ({"answer": "{english}"}, True, Pairs),
        (LABELLED, False, Labels),
    ],
)
def test_the_options_choose_a_format_that_takes_them(options, seq2seq, expected):
    chosen = format_for(DataConfig(**options), seq2seq)
    chosen.check()
    assert type(chosen) is expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": "{q}"}, "--prompt and --answer go together"),
        ({"answer": "{a}"}, "--prompt and --answer go together"),
        ({"answer": "{a}", "answers_only": True}, "--prompt and --answer go together"),
        (TEMPLATES | {"column": "q"}, "--column is for documents"),
        ({"seq2seq": True, "column": "q"}, "--column is for documents"),
        (TEMPLATES | {"split_on": "---"}, "--split-on is for documents"),
        ({"answers_only": True, "template": "{q}"}, "--template is for documents"),
        ({"second_column": "other"}, "needs --label"),
        ({"label": "mood"}, "--label needs --column"),
        (LABELLED | {"seq2seq": True}, "--label is for a classifier, and --seq2seq"),
        (LABELLED | {"second_column": "mood"}, "both the texts and the labels"),
        (LABELLED | TEMPLATES, "texts come from --column, and not from --prompt"),
    ],
)
def test_options_that_do_not_go_together_are_refused_before_any_file_is_read(options, message):
    with pytest.raises(lm.UserError, match=message):
        lm.inspect("missing.csv", **options)


def test_an_objective_for_plain_text_does_not_ignore_the_options_of_examples():
    with pytest.raises(lm.UserError, match="--prompt makes examples"):
        Text(DataConfig(**TEMPLATES)).check()
