"""A run's checkpoints in `lm.evaluate`."""

import csv
import json
import shutil
from glob import glob
from pathlib import Path

import pytest

import lm
from lm.evaluation.evaluated import find_evaluated_models
from lm.evaluation.results import shown
from lm.reports.evaluation import write_reports
from tests.helpers import QUICK, prose, write, write_rows


@pytest.fixture(autouse=True)
def run(trained_run, monkeypatch):
    """It has the checkpoints 20 and 40."""
    monkeypatch.setattr("lm.api.evaluation.write_reports", lambda _: None)
    shutil.copytree(trained_run, "mine")
    write_rows("data/lambada/test.jsonl", [{"text": f"the cat sat {'on' * n}"} for n in (1, 2, 3)])


def evaluate(*models, **options):
    return lm.evaluate(models, "lambada", data_dir="data", out="out", **options)


def stored():
    return shown(json.loads(Path("out/results.json").read_text("utf-8")))


def names(results):
    return [result["model"] for result in results]


def found(*models):
    return [entrant.name for entrant in find_evaluated_models(list(map(str, models)), [])]


def test_what_else_lies_among_checkpoints_is_passed_over(capsys):
    for name in ("60/part", ".60.unfinished", "30.damaged-0a1b2c/part", "notes.txt", "50/part"):
        write(f"mine/checkpoints/{name}", "")
    assert found(*sorted(glob("mine/checkpoints/*"))) == ["mine@20", "mine@40"]
    assert capsys.readouterr().err.count("Passing over it.") == 4
    with pytest.raises(lm.UserError, match="no checkpoint 60"):
        found("mine/checkpoints/60", "mine")
    with pytest.raises(lm.UserError, match="no checkpoint 25"):
        found("mine/checkpoints/20", "mine/checkpoints/25")


def test_names_say_the_run_and_the_step():
    shutil.copytree("mine", "other/Mine")
    assert found("mine/checkpoints", "mine/checkpoints/20/") == ["mine@20", "mine@40"]
    assert found("mine", "mine/checkpoints/40", "other/Mine/checkpoints/*") == [
        "mine",
        "mine@40",
        "Mine-2@20",
        "Mine-2@40",
    ]


def test_a_later_command_extends_the_curve_though_the_run_has_pruned_it(capsys):
    together = lm.evaluate(
        ["mine/checkpoints/40", "mine/checkpoints/20"], "lambada", data_dir="data"
    )
    assert names(together) == ["mine@40", "mine@20"]  # as they were named
    assert [list(result["versus"]) for result in together] == [["mine@20"], []]
    evaluate("mine/checkpoints/20")
    shutil.rmtree("mine/checkpoints/20")

    evaluate("mine/checkpoints/40", limit=2)
    assert names(stored()) == ["mine@40"] and "other rows or settings" in capsys.readouterr().err
    assert names(evaluate("mine/checkpoints/40", limit=3)) == ["mine@40"]
    assert names(stored()) == ["mine@20", "mine@40"]
    assert stored()[1]["versus"] == together[0]["versus"]

    write("out/predictions/mine@20/lambada.jsonl", '{"row": 0}\n')
    evaluate("mine/checkpoints/40")
    assert names(stored()) == ["mine@40"] and "missing or damaged" in capsys.readouterr().err


def test_a_checkpoint_that_cannot_be_read_costs_only_its_point(capsys):
    shutil.rmtree("mine/checkpoints/20/parameters")
    assert names(evaluate("mine/checkpoints")) == ["mine@40"]
    assert "Passing over it." in capsys.readouterr().err
    with pytest.raises(lm.UserError, match="checkpoints/20"):
        evaluate("mine/checkpoints/20", "mine")


def test_a_file_of_the_users_is_not_taken_for_the_curves():
    write("out/curves.json", '{"mine": 1}')
    with pytest.raises(lm.UserError, match=r"curves\.json is not from lm"):
        evaluate("mine/checkpoints")
    assert Path("out/curves.json").read_text("utf-8") == '{"mine": 1}'


@pytest.mark.slow
def test_a_new_run_under_an_old_name_gets_a_curve_of_its_own(monkeypatch):
    monkeypatch.setattr("lm.api.evaluation.write_reports", write_reports)
    evaluate("mine/checkpoints")
    shutil.move("mine", "old/mine")
    overrides = QUICK | {"train.steps": 20, "checkpoint.every": 5, "checkpoint.keep": 9}
    lm.train(data=write("corpus.txt", prose(3000)), out="mine", overrides=overrides, devices=1)
    evaluate(*sorted(glob("mine/checkpoints/*")), "old/mine/checkpoints/40")
    expected = [*(("mine-2", step) for step in (5, 10, 15, 20)), ("mine", 20), ("mine", 40)]
    assert names(stored()) == [f"{run}@{step}" for run, step in expected]
    with Path("out/results.csv").open(encoding="utf-8-sig", newline="") as file:
        assert {(row["run"], int(row["step"])) for row in csv.DictReader(file)} == set(expected)
    page = Path("out/report.html").read_text("utf-8")
    assert "mine-2 (steps 5 to 20)" in page and page.count("Every example, as") == 2
