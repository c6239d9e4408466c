"""The tasks against GPT-2's outputs from Transformers, and training on real text."""

from dataclasses import replace

import pytest

import lm
from lm.api.model import handle_of
from lm.evaluation import runner
from lm.evaluation.cache import ResponseCache
from lm.evaluation.datasets import load_benchmarks
from lm.evaluation.examiners import examiner_for
from lm.evaluation.task import TaskOptions
from lm.evaluation.tasks import BUILT_IN, DEMO_TASKS
from lm.evaluation.tasks.language import detokenize
from tests.helpers import engine_of, prepare, read_rows, texts_of, write_rows


@pytest.mark.parametrize("task", [*DEMO_TASKS, "wsc273", "piqa", "arc_easy"])
def test_gpt2_gives_the_reference_outputs(gpt2, real_data, task):
    expected = read_rows(real_data / "reference-gpt2" / f"{task}.jsonl")
    options = TaskOptions(greedy=True, baselines=False)
    [whole] = load_benchmarks([BUILT_IN[task]], options, real_data / "benchmarks", None)
    benchmark = replace(whole, cases=[whole.cases[row["row"]] for row in expected])
    found = runner.predict(
        benchmark,
        examiner_for(handle_of(gpt2)),
        engine_of(gpt2),
        ResponseCache(None),
        64,
        lambda *_: None,
    )
    for ours, theirs in zip(found, expected, strict=True):
        for key, value in theirs.items():
            assert ours[key] == (pytest.approx(value, abs=2e-3) if "logprob" in key else value)
    if task == "wsc273":
        assert sum(p["choice"] == p["gold"] for p in found) == 163


def test_shakespeare_reaches_nanogpts_loss_in_200_steps(real_data):
    run = lm.train("shakespeare", data=real_data / "corpora/tinyshakespeare.txt", devices=1)
    assert run.step <= 200 and run.val_loss <= 1.898
    assert read_rows(run.path / "metrics.jsonl")[-1]["val_tokens"] == 111_539
    assert run.load().parameter_count <= 810_000


def test_the_novels_lose_their_marks_and_carriage_returns(real_data):
    folder = real_data / "corpora/novels"
    expected = [path.read_text("utf-8-sig") for path in sorted(folder.iterdir())]
    assert texts_of(prepare(folder, tokenizer="gpt2")) == expected


def test_a_score_is_the_wikitext_tasks_on_the_same_text(gpt2, real_data):
    rows = sorted(
        read_rows(real_data / "benchmarks/wikitext2/test.jsonl"), key=lambda r: len(r["page"])
    )
    write_rows("data/wikitext2/test.jsonl", pages := rows[8:12])
    [task] = lm.evaluate(gpt2, ["wikitext2"], data_dir="data")
    scores = lm.score(gpt2, write_rows("a.jsonl", [detokenize(row["page"]) for row in pages]))
    assert scores["perplexity"] == pytest.approx(task["metrics"]["token_perplexity"], rel=1e-5)
    bits = scores["bits_per_byte"] * scores["bytes"] / sum(len(r["page"].encode()) for r in pages)
    assert bits == pytest.approx(task["metrics"]["bits_per_byte"], rel=1e-5)
    assert scores["tokens"] > 4 * gpt2.context
