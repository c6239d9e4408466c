from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest

from lm.evaluation.fingerprints import data_fingerprint
from lm.evaluation.tasks.answering import Conversation, Question
from lm.evaluation.tasks.choice import after_prompt
from lm.evaluation.tasks.language import Passage, scored_text
from lm.evaluation.tasks.summarization import Article
from lm.evaluation.tasks.translation import Pair
from lm.files import digest

QUESTION = "Question(text='q', answers=['a'], cue='')"


@pytest.mark.parametrize(
    ("example", "stored"),
    [
        (Question("q", ["a"]), QUESTION),
        (
            Conversation("it's", "s", [Question("q", ["a"])]),
            f"""Conversation(story="it's", source='s', turns=[{QUESTION}])""",
        ),
        (after_prompt("p", ["a"], 0), "Choices(options=['a'], pairs=[('p', ' a')], gold=0)"),
        (Passage("{a}", "é\n"), "Passage(context='{a}', word='é\\n')"),
        (scored_text("a b"), "ScoredText(text='a b', words=2, bytes=3)"),
        (Article("b", "h"), "Article(body='b', highlights='h')"),
        (Pair("s", "t"), "Pair(source='s', target='t')"),
    ],
)
def test_a_renamed_class_keeps_the_stored_fingerprint(example, stored, monkeypatch):
    monkeypatch.setattr(type(example), "__repr__", lambda _: "Renamed()")
    assert data_fingerprint([example], [example]) == digest(f"([{stored}], ({stored},))")[:16]


def test_a_plugins_examples_are_hashed_by_their_values_alone():
    class Plain:
        def __init__(self, value):
            self.value = value

    class Named(NamedTuple):
        item: object

    @dataclass
    class Data:
        field: object

    zeros, other = np.zeros(5000), np.zeros(5000)
    other[2500] = 1  # An array's repr leaves out its middle.
    assert len({data_fingerprint([kind(zeros)], []) for kind in (Plain, Named, Data)}) == 1
    assert data_fingerprint([Plain(zeros)], []) != data_fingerprint([Plain(other)], [])
