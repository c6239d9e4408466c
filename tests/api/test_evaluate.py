import json
import shutil
from dataclasses import replace
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

import lm
from lm.evaluation import cache
from lm.evaluation.cache import ResponseCache
from lm.evaluation.datasets import DEMO_FOLDER
from lm.evaluation.folder import ResultsFolder
from lm.evaluation.task import TaskData
from lm.evaluation.tasks import BUILT_IN
from lm.inference import sampling
from lm.inference.engine import Engine
from lm.inference.requests import Generation, GenerationRequest, Sampling
from lm.reports.table import format_table
from lm.tokenizer.bpe import character_tokenizer
from tests.helpers import (
    MODERN,
    as_model,
    engine_of,
    make_engine,
    prepare,
    prose,
    random_parameters,
    read_rows,
    write,
    write_rows,
)

PASSAGES = [{"text": f"passage number {n} of this set has these nine words"} for n in range(30)]


def model(seed=0, name="random"):
    return as_model(name, make_engine(MODERN, random_parameters(MODERN, seed)))


@pytest.fixture(autouse=True)
def data(monkeypatch):
    monkeypatch.setattr("lm.api.evaluation.write_reports", lambda _: None)
    shutil.copytree(DEMO_FOLDER, "data")
    write_rows("data/lambada/test.jsonl", PASSAGES)


@pytest.fixture
def scored(monkeypatch):
    """How many requests each call of the engine had to score."""
    counts, score = [], Engine.score

    def spy(self, requests, *rest):
        counts.append(len(requests))
        return score(self, requests, *rest)

    monkeypatch.setattr(Engine, "score", spy)
    return counts


def lambada(subject=None, out="out", **options):
    results = lm.evaluate(subject or model(), "lambada", data_dir="data", out=out, **options)
    return results[-1], read_rows(f"{out}/predictions/{results[-1]['model']}/lambada.jsonl")


def test_the_papers_four_tasks_by_default_and_at_any_batch_size():
    def generations(batch_size):
        results = lm.evaluate(
            model(), data_dir="data", batch_size=batch_size, out=f"out{batch_size}"
        )
        assert [r["task"] for r in results] == ["coqa", "wmt14_fr_en", "cnn_dailymail", "nq_open"]
        assert results == json.loads(Path(f"out{batch_size}/results.json").read_text())
        assert results[2]["shortened"] == {"cut_generation": 3, "cut_text": 3}
        assert results[1]["protocol"]["setting"].startswith("few-shot")
        files = sorted(Path(f"out{batch_size}/predictions/random").iterdir())
        return [
            p.get("generation", p.get("generations")) for file in files for p in read_rows(file)
        ]

    assert generations(1) == generations(4) == generations(16)


@pytest.mark.slow
def test_a_limit_is_a_seeded_subset_that_changes_no_prediction():
    _, everything = lambada(out="all")
    result, some = lambada(limit=5)
    rows = [p["row"] for p in some]
    assert (result["examples"], result["protocol"]["limit"]) == (5, 5) and rows != list(range(5))
    assert [p["logprob"] for p in some] == pytest.approx(
        [everything[n]["logprob"] for n in rows], abs=1e-4
    )
    assert set(rows) < {p["row"] for p in lambada(limit=9)[1]}
    assert rows != [p["row"] for p in lambada(limit=5, seed=1)[1]]


def test_an_interrupted_evaluation_redoes_nothing(monkeypatch, scored):
    record, recorded = ResponseCache.record, []

    def interrupted(self, *arguments):
        if len(recorded) == 12:
            raise KeyboardInterrupt
        recorded.append(record(self, *arguments))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ResponseCache, "record", interrupted)
        lambada()
    [journal] = Path("out/answers").iterdir()
    write(journal, journal.read_bytes()[:-20])  # The last answer was being written.
    resumed, _ = lambada()
    assert lambada()[0] == resumed and scored == [30, 19, 0]
    assert resumed["metrics"] == pytest.approx(lambada(out="fresh")[0]["metrics"], rel=1e-4)


def test_an_answer_is_found_again_only_by_the_same_model_request_and_code(monkeypatch):
    folder, parameters = ResultsFolder(Path("out")), random_parameters(MODERN, 0)
    engine, request = make_engine(MODERN, parameters), GenerationRequest((1, 2), 5)
    folder.responses(engine).record(request, answer := Generation("a", [97], -1.0, "length"))
    assert folder.responses(make_engine(MODERN, parameters)).find(request).text == answer.text
    for change in ({"prompt": (1,)}, {"seed": (1,)}, {"sampling": Sampling(1)}, {"beams": 2}):
        assert not folder.responses(engine).find(replace(request, **change))
    for change in ({"ends": (5,)}, {"chat_template": "{{ messages }}"}):
        other = make_engine(MODERN, parameters, tokenizer=engine.tokenizer.with_metadata(**change))
        assert not folder.responses(other).find(request)
    assert not folder.responses(engine_of(model(seed=1))).find(request)

    assert Path(sampling.__file__).is_relative_to(cache.SOURCE)
    monkeypatch.setattr(cache, "SOURCE", Path("source"))
    monkeypatch.setattr(cache, "code_fingerprint", cache.code_fingerprint.__wrapped__)
    write("source/inference/sampling.py", "draw = 1")
    folder.responses(engine).record(request, answer)
    assert folder.responses(engine).find(request)
    write("source/inference/sampling.py", "draw = 2")
    assert not folder.responses(engine).find(request)


def test_models_of_one_name_keep_their_entries_and_get_a_paired_difference(scored):
    first, second = lambada()[0], lambada(model(seed=1))[0]
    assert (first["model"], second["model"]) == ("random", "random-2")
    assert ResultsFolder(Path("out")).read() == [first, second]
    versus = second["versus"]["random"]
    gap = second["metrics"]["perplexity"] - first["metrics"]["perplexity"]
    low, high = versus["intervals"]["perplexity"]
    assert low < versus["metrics"]["perplexity"] == gap < high
    assert lm.evaluate([model(), model(seed=1)], "lambada", data_dir="data") == [first, second]
    assert not Path("results").exists()

    write_rows("data/lambada/test.jsonl", [{"text": "a changed row"}, *PASSAGES[1:]])
    changed, _ = lambada(model(seed=1))
    assert changed["model"] == "random-2" and scored[-1] == 1 and not changed["versus"]
    assert ResultsFolder(Path("out")).read() == [first | {"set_aside": True}, changed]
    assert json.loads(Path("out/replaced.json").read_text("utf-8")) == [second]


def test_a_task_that_cannot_be_encoded_is_not_run():
    tokenizer = character_tokenizer(row["text"] for row in PASSAGES)
    subject = as_model("chars", make_engine(tokenizer=tokenizer))
    skipped, run = results = lm.evaluate(subject, ["nq_open", "lambada"], data_dir="data")
    assert (skipped["examples"], skipped["metrics"], run["examples"]) == (0, {}, 30)
    assert "not run on chars" in format_table(results)


@pytest.mark.parametrize("stored", [False, True])
def test_overlap_is_counted_and_scored_without(stored):
    leaked = "Passage NUMBER 3, of this\nset has these (nine) words! "
    leaked += "passage number 7 of this set has these"
    corpus = write("corpus/a.txt", prose(16_380) + " " + leaked + " " + prose(4000))
    write("corpus/b.txt", "passage number 9 of this")  # An 8-gram does not span documents.
    write("corpus/c.txt", "set has these nine words")
    source = prepare(corpus, out="store").folder if stored else "corpus"
    result, predictions = lambada(overlap=source)
    overlap = result["overlap"]
    assert (overlap["ngrams"], overlap["rows"]) == (90, [3, 7])
    assert overlap["percent_found"] == pytest.approx(100 * 4 / 90)
    clean = [p["logprob"] for p in predictions if p["row"] not in (3, 7)]
    assert overlap["without"]["examples"] == 28
    assert overlap["without"]["metrics"]["perplexity"] == pytest.approx(
        2.718281828 ** -(sum(clean) / 28)
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", r"test.jsonl has no rows"),
        ('{"text": "a b"}\n{"text": "a\n', r"test.jsonl, line 2: this is not valid JSON"),
        ('{"passage": "a b"}\n', r"test.jsonl, line 1: there is no column text \(it has passage"),
    ],
)
def test_bad_data_is_named_with_its_place(content, message, trained_run):
    write("data/lambada/test.jsonl", content)
    with pytest.raises(lm.UserError, match=message):
        lm.evaluate(trained_run, ["coqa", "lambada"], data_dir="data", limit=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tasks": ["piqa", "coqa", "arc_easy"]}, r"no data for piqa .*, arc_easy"),
        ({"tasks": ["cocqa"]}, "Did you mean coqa"),
        ({"shots": 9}, "too few for 9 shots"),
        ({"limit": 0}, "--limit"),
        ({"demo": True}, "not both"),
        ({"overlap": "nowhere"}, "No file"),
        ({"out": "theirs"}, "Choose another --out"),
    ],
)
def test_mistakes_are_named_before_any_work(options, message, trained_run):
    write("theirs/results.json", '{"mine": 1}')
    with pytest.raises(lm.UserError, match=message):
        lm.evaluate(trained_run, data_dir="data", **options)


def test_overlap_with_no_text_is_not_reported_as_clean():
    write("scans/a.png", b"\x89PNG")
    with pytest.raises(lm.UserError, match="no text in scans"):
        lambada(overlap="scans")


def test_reports_are_never_stale_and_never_someone_elses():
    write("theirs/report.html", "mine")
    with pytest.raises(lm.UserError, match="not from lm"):
        lambada(out="theirs")
    lambada()
    stale = write("out/report.html", "<title>Zero-shot results of the last command")
    lambada(limit=2)
    assert not stale.exists()


@pytest.mark.slow
def test_the_hub_route_reads_only_its_split_and_gives_the_same_scores(monkeypatch):
    Path("hub").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(PASSAGES), "hub/test.parquet")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(PASSAGES[:1]), "hub/train.parquet")
    expected, _ = lambada()
    monkeypatch.setattr(BUILT_IN["lambada"], "data", TaskData("lambada", "test", "hub", "default"))
    assert lm.evaluate(model(), "lambada")[0]["metrics"] == expected["metrics"]
    shutil.rmtree("hub")  # It is cached now.
    assert lm.evaluate(model(), "lambada")[0]["protocol"]["data"] == "hub:default:test"
