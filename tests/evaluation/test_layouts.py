"""Benchmarks as their authors publish them give the examples of the hub's layout."""

import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from lm.errors import UserError
from lm.evaluation.datasets import load_benchmarks
from lm.evaluation.task import TaskOptions
from lm.evaluation.tasks import BUILT_IN
from tests.helpers import write, write_rows


def examples(task, folder):
    [benchmark] = load_benchmarks([BUILT_IN[task]], TaskOptions(), Path(folder), None)
    return [case.example for case in benchmark.cases]


def test_coqa():
    def story(turns):
        extra = {"0": turns(["a miller", "two"])}
        texts = {"questions": turns(["Who?", "How many?"]), "answers": turns(["the miller", "2"])}
        return {
            "source": "mctest",
            "story": "The miller had 2.",
            "additional_answers": extra,
        } | texts

    published = story(lambda texts: [{"input_text": text, "turn_id": 1} for text in texts])
    write(
        "theirs/coqa/coqa-dev-v1.0.json",
        json.dumps({"version": "1.0", "data": [published]}, indent=2),
    )
    write_rows("hub/coqa/validation.jsonl", [story(lambda texts: {"input_text": texts})])
    assert examples("coqa", "theirs") == examples("coqa", "hub")
    assert examples("coqa", "theirs")[0].turns[1].answers == ["2", "two"]


def test_arc():
    choices = [{"text": "a rock", "label": "A"}, {"text": "a boat", "label": "B"}]
    row = {"question": {"stem": "What floats?", "choices": choices}, "answerKey": "B"}
    for split in ("Test", "Dev", "Train"):
        write_rows(f"theirs/arc_easy/ARC-Easy-{split}.jsonl", [row] * len(split))
    write("theirs/arc_easy/ARC-Easy-Test.csv", "questionID,question\n1,What floats? (A) a rock\n")
    found = examples("arc_easy", "theirs")
    assert len(found) == 4 and found[0].pairs[found[0].gold] == (
        "Question: What floats?\nAnswer:",
        " a boat",
    )


@pytest.mark.parametrize("name", ["valid", "validation"])
def test_piqa_with_its_labels_in_a_file_of_their_own(name):
    write_rows(f"theirs/piqa/{name}.jsonl", [{"goal": "Moor", "sol1": "Tie", "sol2": "Paint"}] * 2)
    write("theirs/piqa/valid-labels.lst", "0\r\n1\r\n")
    assert [example.gold for example in examples("piqa", "theirs")] == [0, 1]
    write("theirs/piqa/valid-labels.lst", "0\n")
    with pytest.raises(UserError, match="1 labels for 2 rows"):
        examples("piqa", "theirs")


def test_the_hubs_shards_are_read_in_order_and_none_may_be_missing():
    Path("hub/lambada").mkdir(parents=True)
    for n in range(2):
        table = pyarrow.table({"text": [f"shard {n}"]})
        pyarrow.parquet.write_table(table, f"hub/lambada/test-0000{n}-of-00002.parquet")
    assert [example.word for example in examples("lambada", "hub")] == ["0", "1"]
    Path("hub/lambada/test-00001-of-00002.parquet").unlink()
    with pytest.raises(UserError, match="one of 2 shards, and 1 are there"):
        examples("lambada", "hub")
