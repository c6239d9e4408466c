"""CORE against its protocol, written out plainly here, on a model in float64 NumPy."""

import csv
import random
import subprocess
from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_softmax

import lm
from bench.core_coverage import core_coverage
from lm.evaluation.core import loading
from lm.evaluation.core.aggregate import CoreAggregate
from lm.evaluation.core.published import departures
from lm.evaluation.core.suite import CORE_TASKS
from lm.evaluation.core.tasks import CoreRow
from lm.evaluation.folder import ResultsFolder
from lm.evaluation.prompts import Prompter
from lm.evaluation.results import shown
from lm.evaluation.task import Case, TaskOptions
from lm.exchange.models import find_model
from lm.files import cache_folder
from lm.inference.requests import Score
from lm.reports.card import model_card
from lm.reports.figure import draw_figure
from lm.reports.table import format_table
from lm.tokenizer.bpe import byte_tokenizer, character_tokenizer
from tests import reference
from tests.helpers import (
    GPT2,
    TRANSLATOR,
    as_model,
    column,
    make_engine,
    prose,
    random_parameters,
    read_rows,
    train_quickly,
    write,
    write_rows,
)

# Each task's kind, shots and two chance levels. A star marks the delimiter "\nAnswer: ".
PROTOCOL = """
    hellaswag_zeroshot C 0 25 25; hellaswag C 10 25 25; jeopardy* E 10 0 0
    bigbench_qa_wikidata E 10 0 0; arc_easy* C 10 25 25; arc_challenge* C 10 25 25; copa C 0 50 50
    commonsense_qa C 10 20 40.3; piqa* C 10 50 50; openbook_qa C 0 25 25; lambada_openai E 0 0 0
    winograd S 0 50 50; winogrande S 0 50 50; bigbench_dyck_languages E 10 0 0
    agi_eval_lsat_ar C 3 20 25; bigbench_cs_algorithms E 10 0 0; bigbench_operators E 10 0 0
    bigbench_repeat_copy_logic E 10 0 0; squad E 10 0 0; coqa E 0 0 0; boolq* C 10 62 62
    bigbench_language_identification C 10 9.1 25
"""
SUITE = {
    f"core/{name.rstrip('*')}": (kind, int(shots), "\nAnswer: " if "*" in name else " ", *levels)
    for name, kind, shots, *levels in map(str.split, PROTOCOL.strip().replace("\n", ";").split(";"))
}
ROWS = 13
CONFIG = GPT2.model_copy(update={"context": 96, "layers": 1})


def model(seed=0, name="random"):
    return as_model(name, make_engine(CONFIG, random_parameters(CONFIG, seed)))


def path_of(task):
    return Path("data/core", CORE_TASKS[task].file.path)


@pytest.fixture(autouse=True)
def data():
    draw = random.Random(0)

    def word():
        return "".join(draw.choices("abc", k=draw.randint(1, 3)))

    def row(kind):
        options = [f"{word()}{n}" for n in range(3)]
        return {
            "C": {"query": word(), "choices": options, "gold": draw.randrange(3)},
            "S": {"context_options": options, "continuation": word(), "gold": draw.randrange(3)},
            "E": {"context": f" {word()} \n", "continuation": word()},
        }[kind]

    for task, (kind, *_) in SUITE.items():
        write_rows(path_of(task), [row(kind) for _ in range(ROWS)])


@pytest.fixture
def no_reports(monkeypatch):
    monkeypatch.setattr("lm.api.evaluation.write_reports", lambda _: None)


def evaluate(tasks="core", models=None, **options):
    results = lm.evaluate(models or model(), tasks, **{"data_dir": "data", "out": "out"} | options)
    return {result["task"]: result for result in results}


def plainly(task, limit=None):
    """For each row: its options' log-probabilities of each scored token, and its verdict."""
    kind, shots, delimiter, *_ = SUITE[task]
    parameters = random_parameters(CONFIG)
    rows = read_rows(path_of(task))
    random.Random(1337).shuffle(rows)
    rows = rows[:limit]

    def texts(row):
        if kind == "C":
            return [row["query"] + delimiter + choice for choice in row["choices"]]
        if kind == "S":
            return [start + delimiter + row["continuation"] for start in row["context_options"]]
        return [row["context"].strip() + delimiter + row["continuation"]]

    for i, row in enumerate(rows):
        solved = random.Random(1234 + i).sample(rows[:i] + rows[i + 1 :], shots)
        lead = "".join(texts(each)[each.get("gold", 0)] + "\n\n" for each in solved)
        options = [[256, *(lead + text).encode()] for text in texts(row)]
        logprobs, is_top = [], True
        for ids in options:
            if kind == "E":
                count = len(row["continuation"]) + 1  # with the delimiter's last space
            else:
                columns = zip(*(o if kind == "C" else o[::-1] for o in options), strict=False)
                same = next(n for n, tokens in enumerate(columns) if len(set(tokens)) > 1)
                count = len(ids) - same if kind == "C" else same
            ids = ids[-CONFIG.context :]
            table = log_softmax(reference.logits(CONFIG, parameters, ids), axis=1)[-count - 1 : -1]
            logprobs.append(table[range(count), ids[-count:]])
            is_top = table.argmax(axis=1).tolist() == ids[-count:]
        best = np.argmax([each.mean() for each in logprobs])
        yield logprobs, is_top if kind == "E" else best == row["gold"]


def check_against_the_protocol(task, limit=None):
    predictions = read_rows(f"out/predictions/random/{task}.jsonl")
    for prediction, (logprobs, is_right) in zip(predictions, plainly(task, limit), strict=True):
        assert prediction["correct"] == is_right
        if "mean_losses" in prediction:
            losses = [-each.mean() for each in logprobs]
            assert prediction["mean_losses"] == pytest.approx(losses, abs=1e-4)
        else:
            assert prediction["logprob"] == pytest.approx(logprobs[0].sum(), abs=1e-4)
    return np.mean([prediction["correct"] for prediction in predictions])


@pytest.mark.slow
def test_every_row_and_the_aggregate_follow_the_protocol(no_reports):
    results = evaluate()
    assert list(results) == [*SUITE, "core"]
    accuracies = np.array([check_against_the_protocol(task) for task in SUITE])
    assert [results[task]["metrics"] for task in SUITE] == [
        {"acc": pytest.approx(100 * accuracy)} for accuracy in accuracies
    ]
    chances = np.array([levels[-2:] for levels in SUITE.values()], float).T / 100
    expected = 100 * ((accuracies - chances) / (1 - chances)).mean(axis=1)
    assert results["core"]["metrics"] == pytest.approx(
        {"core": expected[0], "core_v2": expected[1]}
    )
    # Both prompts that were cut and prompts that were not have been checked.
    assert results["core/piqa"]["shortened"] == {"cut_text": ROWS}
    assert results["core/piqa"]["not_comparable"] == ["other_data", "short_context"]
    assert results["core/agi_eval_lsat_ar"]["not_comparable"] == ["other_data"]


def test_another_limit_reuses_no_answer_to_another_prompt(no_reports, capsys):
    task = "core/agi_eval_lsat_ar"
    for limit in (5, 7, 5):
        capsys.readouterr()
        assert evaluate(task, limit=limit)[task]["not_comparable"] == ["limit", "other_data"]
        check_against_the_protocol(task, limit)
    assert "Reused 15 answers" in capsys.readouterr().err


def ask(task, pairs, tokenizer=None, context=64):
    case = Case(0, CoreRow(pairs, 0), (), TaskOptions())
    return case, CORE_TASKS[task].ask(case, Prompter(tokenizer or byte_tokenizer(), context))


@pytest.mark.parametrize(("choices", "chosen"), [(["a", "ab"], 0), (["ab", "a", "abc"], 0)])
def test_an_option_with_no_tokens_of_its_own_wins_only_in_first_place(choices, chosen):
    case, queries = ask("core/copa", [("q", choice) for choice in choices])
    answers = [Score(-q.request.scored, q.request.scored, False, False) for q in queries]
    prediction = CORE_TASKS["core/copa"].judge(case, queries, answers)
    assert prediction["choice"] == chosen
    assert prediction["mean_losses"][choices.index("a")] is None


def test_an_exact_answer_needs_every_token_to_be_the_top_one():
    case, queries = ask("core/coqa", [("q", "ab")])
    for greedy in (True, False):
        answer = Score(-1, 3, greedy, last_greedy=True)
        assert CORE_TASKS["core/coqa"].judge(case, queries, [answer])["correct"] is greedy


def test_a_start_token_takes_the_place_of_end_of_text():
    tokenizer = byte_tokenizer().with_metadata()
    vars(tokenizer)["prefix"] = (7,)
    _, [query] = ask("core/coqa", [("q", "a")], tokenizer)
    assert query.request.tokens == (7, *b"q a") and query.prompt == "q"


def test_an_answer_longer_than_the_context_is_scored_whole():
    _, [query] = ask("core/coqa", [("question", "long answer")], context=8)
    assert (bytes(query.request.tokens), query.request.scored) == (b"n long answer", 12)
    assert query.shortened == {"cut_text"}


@pytest.mark.parametrize(
    ("context", "vocabulary", "cut", "expected"),
    [
        (1024, 50_257, {"cut_text": 3}, []),  # as GPT-2's own were
        (512, 50_257, {}, []),
        (512, 50_257, {"cut_text": 3}, ["short_context"]),
        (1024, 257, {"cut_text": 3}, ["short_context"]),
    ],
)
def test_cuts_count_where_a_model_sees_less_than_gpt2(context, vocabulary, cut, expected):
    protocol = {"rows_in_data": 9, "unpinned_files": [], "context": context, "limit": 100}
    assert (
        departures({"examples": 9, "protocol": protocol, "shortened": cut}, vocabulary) == expected
    )


@pytest.mark.parametrize(
    ("tasks", "options", "message"),
    [
        ("core", {"shots": 0}, "Leave out --shots"),
        ("core/copa", {"seed": 1}, "Leave out --seed"),
        ("core", {"limit": 10}, "--limit must be 11 or more"),
        ("core/agi_eval_lsat_ar", {"limit": 3}, "--limit must be 4 or more"),
        ("core", {"data_dir": None, "demo": True}, "--demo has no examples for core"),
        ("core", {"data_dir": "data/core"}, "has no folder core"),
        ("core/sqad", {}, "CORE has no task core/sqad.*core/squad"),
    ],
)
def test_what_would_change_the_protocol_is_refused(tasks, options, message):
    with pytest.raises(lm.UserError, match=message):
        evaluate(tasks, **options)


def test_an_encoder_decoder_is_refused():
    with pytest.raises(lm.UserError, match=r"cannot take core\. "):
        evaluate(models=as_model("translator", make_engine(TRANSLATOR)))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"query": "q", "choices": ["a", "b"], "gold": 2}], "line 1: gold is '2'"),
        ([{"query": "q", "choices": "a or b", "gold": 0}], "two or more options"),
        ([{"query": "q", "choices": ["a", "b"], "gold": 0}] * 10, "too few for 10 shots"),
    ],
)
def test_a_faulty_file_is_refused(rows, message):
    write_rows(path_of("core/piqa"), rows)
    with pytest.raises(lm.UserError, match=message):
        evaluate("core/piqa")


@pytest.mark.slow
def test_a_missing_or_failed_task_leaves_no_aggregate(capsys):
    path_of("core/squad").unlink()
    write_rows(path_of("core/coqa"), [{"context": "Ω", "continuation": "a"}])
    with pytest.raises(lm.UserError, match="has no data for core/squad"):
        evaluate("core/squad")
    tokenizer = character_tokenizer("abc012 \nAnswer:")
    results = evaluate(models=as_model("letters", make_engine(CONFIG, tokenizer=tokenizer)))
    assert "so there will be no aggregate" in capsys.readouterr().err
    assert sum(bool(result["metrics"]) for result in results.values()) == 20
    assert results["core"]["metrics"] == {}
    table = format_table(list(results.values()))
    assert "has no score for core/squad, core/coqa." in table
    assert "core/coqa: not run on letters." in table
    assert "has no score for core/squad, core/coqa." in Path("out/report.html").read_text("utf-8")


@pytest.mark.slow
def test_models_are_compared_across_commands_and_reported():
    # The corpus gives away one row of COPA.
    leak = {"query": "one two three four five six seven", "choices": ["eight", "nine"], "gold": 0}
    write_rows(path_of("core/copa"), [leak, *read_rows(path_of("core/copa"))])
    write("corpus.txt", f"{leak['query']} eight")
    first = evaluate(out="out")["core"]
    results = evaluate(models=model(1, "other"), overlap="corpus.txt")
    second = results["core"]
    gap = second["versus"]["random"]
    assert gap["metrics"]["core"] == second["metrics"]["core"] - first["metrics"]["core"]
    assert gap["intervals"]["core"][0] < gap["metrics"]["core"] < gap["intervals"]["core"][1]
    assert "random" in results["core/copa"]["versus"]
    assert second["overlap"]["without"]["examples"] == second["examples"] - 1

    stored = ResultsFolder(Path("out")).read()
    table, page = format_table(stored), Path("out/report.html").read_text("utf-8")
    for text in (table, page):
        assert "other (not comparable)" in text and "25.65" in text and "32.3" in text
        assert "its data is not the pinned commit" in text
    with Path("out/results.csv").open(encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["task"] == "core"]
    assert {"score", "difference", "published", "not_comparable"} <= {row["kind"] for row in rows}
    axes = draw_figure(stored).axes
    assert len(axes) == 2
    assert all(any("Not comparable" in text.get_text() for text in each.texts) for each in axes)

    # An aggregate is not shown beside scores that it is not the mean of.
    evaluate("core/copa", limit=5)
    assert "core" not in {result["task"] for result in shown(ResultsFolder(Path("out")).read())}


def measures(hits):
    """`hits` has a row for each task."""
    predictions = [
        {"task": task, "task_row": row, "correct": hit}
        for task, of_task in zip(SUITE, hits, strict=True)
        for row, hit in enumerate(of_task)
    ]
    return CoreAggregate().measure(predictions)["core"]


def test_the_interval_counts_a_row_of_hellaswag_once():
    rows = 2000
    hits = np.zeros((22, rows), bool)
    hits[:2, ::2] = True
    low, high = measures(hits).interval()
    error = 2 * (100 / 0.75 / 22) * 0.5 / rows**0.5  # of twice the one mean
    assert (high - low) / 2 == pytest.approx(1.96 * error, rel=0.01)
    hits[1] = ~hits[0]  # Their errors now cancel.
    low, high = measures(hits).interval()
    assert 0 < high - low < error


def test_rows_that_leave_out_a_task_have_no_aggregate():
    whole = measures(np.zeros((22, 2), bool))
    assert whole.is_defined_on(range(1, 44)) and not whole.is_defined_on(range(2, 44))


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "skill"), [(11, 0), (50, 0.3)])
def test_the_intervals_cover(rows, skill):
    assert all(0.93 <= share < 0.995 for share in core_coverage(rows, skill, trials=400))


@pytest.fixture
def pinned(server, monkeypatch):
    """COPA's file, on a server of ours, with the id that Git gives it as its pin."""
    task, path = CORE_TASKS["core/copa"], path_of("core/copa")
    blob = subprocess.check_output(["git", "hash-object", "--no-filters", path], text=True).strip()
    monkeypatch.setattr(task, "file", task.file._replace(blob=blob))
    monkeypatch.setattr(loading, "ADDRESS", server.url)
    server.pages[f"/{task.file.path}"] = (200, {}, path.read_bytes())
    return f"/{task.file.path}"


def downloaded():
    return evaluate("core/copa", data_dir=None, out=None)["core/copa"]


def test_a_file_is_downloaded_once_and_again_if_it_is_damaged(server, pinned):
    result = downloaded()
    assert result["not_comparable"] == []
    assert result["protocol"]["data"].startswith("mosaicml/llm-foundry@")
    assert evaluate("core/copa", out=None)["core/copa"]["not_comparable"] == []
    page = server.pages.pop(pinned)
    assert downloaded() == result
    [cached] = cache_folder("downloads").rglob("copa.jsonl")
    cached.write_bytes(b"".join(page[2].splitlines(keepends=True)[1:]))
    server.pages[pinned] = page
    assert downloaded() == result


def test_a_download_that_fails_or_differs_is_refused(server, pinned):
    server.pages[pinned] = (200, {}, server.pages[pinned][2].replace(b"a", b"b"))
    with pytest.raises(lm.UserError, match=r"wrong checksum.*--data-dir DIR"):
        downloaded()
    server.pages.clear()
    with pytest.raises(lm.UserError, match=r"Could not download.*HTTP 404.*--data-dir DIR"):
        downloaded()


@pytest.mark.slow
def test_core_during_training(capsys):
    write("corpus.txt", prose(3000))
    settings = {"log.tasks": "core", "log.data_dir": "data"}  # The run is shorter than the period.
    with pytest.raises(lm.UserError, match=r"log\.tasks_limit must be 11 or more"):
        train_quickly(log__tasks_limit=5, **settings)
    run = train_quickly(log__tasks_limit=11, **settings)
    said = [line for line in capsys.readouterr().err.splitlines() if " on core" in line]
    assert len([line for line in said if line.startswith("Step 6")]) == 1
    results = evaluate(models=run.path, limit=11, out=None)
    assert column("run", "core/core") == [None] * 5 + [results["core"]["metrics"]["core"]]
    assert column("run", "core/copa/acc")[-1] == results["core/copa"]["metrics"]["acc"]
    card = model_card(find_model(str(run.path)), 6, list(results.values()))
    assert "is not comparable with published figures: it has 242 of 286 rows" in card

    path_of("core/squad").unlink()
    with pytest.raises(lm.UserError, match=r"no data for core/squad.*log\.data_dir=DIR"):
        train_quickly("another", **settings)
