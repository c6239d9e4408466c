"""A task from a user's own file: in `lm zeroshot`, during training, and in the reports."""

import json
from pathlib import Path

import pytest

import lm
from lm import registry
from lm.evaluation.folder import ResultsFolder
from lm.reports.evaluation import write_reports
from tests import test_plugins
from tests.helpers import as_model, column, train_quickly, uniform_engine, write, write_rows

forget = test_plugins.forget  # a fixture

BOOLQ = """
from lm import plugin

@plugin.task("boolq")
class BoolQ(plugin.MultipleChoice):
    title = "Yes or no"
    data = plugin.TaskData("boolq", "validation", "google/boolq")
    columns = ("passage", "question", "answer")
    template = "{passage}\\nQuestion: {question}?\\nAnswer:"

    def parse(self, row):
        prompt = self.template.format(passage=row.text("passage"), question=row.text("question"))
        return plugin.after_prompt(prompt, ["no", "yes"], int(row.text("answer").lower() == "true"))
"""
OTHERS = """
from pathlib import Path
from lm import plugin

class OnBoolQ:
    data = Path("data/boolq/validation.jsonl")
    columns = ("question",)

@plugin.task("short")
class Short(OnBoolQ, plugin.ShortAnswer):
    max_tokens = 2

    def parse(self, row):
        return plugin.Question(row.text("question"), ["so"])

@plugin.task("fluent")
class Fluent(OnBoolQ, plugin.Perplexity):
    def parse(self, row):
        return plugin.scored_text(row.text("question"))

@plugin.task("sizes")
class Sizes(OnBoolQ, plugin.Task):
    def parse(self, row):
        return row.text("question")

    def ask(self, case, prompter):
        return prompter.choices([("", case.example)])

    def judge(self, case, queries, answers):
        return {"count": answers[0].token_count}

    def measure(self, predictions):
        return {"is_long": plugin.accuracy([p["count"] > 5 for p in predictions])}

    def protocol(self, options):
        return {}

    def text(self, example):
        return example
"""


@pytest.fixture(autouse=True)
def rows():
    answers = {"is it": False, "was it so": False, "will it be": False, "can it be": True}
    table = [{"passage": "It is.", "question": q, "answer": a} for q, a in answers.items()]
    write_rows("data/boolq/validation.jsonl", table)


def evaluate(tasks, **options):
    return lm.evaluate(as_model("even", uniform_engine()), tasks, data_dir="data", **options)


@pytest.mark.slow
def test_each_base_class_makes_a_task():
    for name, code in {"boolq.py": BOOLQ, "others.py": OTHERS}.items():
        registry.load_plugin(str(write(name, code)))
    boolq, short, fluent, sizes = evaluate(["boolq", "short", "fluent", "sizes"])
    assert boolq["metrics"]["acc"] == 75  # A uniform model prefers the shorter answer, no.
    assert short["metrics"]["exact_match"] == 0 and "2 tokens" in short["protocol"]["decoding"]
    assert fluent["metrics"]["bits_per_byte"] == pytest.approx(8, rel=1e-4)
    assert sizes["metrics"] == {"is_long": 75}


@pytest.mark.slow
def test_its_results_are_reported_alike_with_no_plugin(trained_run, run_here, forget):
    plugins = ["--plugin", write("boolq.py", BOOLQ), "--plugin", write("others.py", OTHERS)]
    run_here("zeroshot", trained_run, *plugins, "--tasks", "boolq,sizes", "--data-dir", "data")
    page = Path("results/report.html").read_text("utf-8")
    assert "Yes or no" in page and "Question: was it so?" in page and "count" in page

    forget()
    write_reports(ResultsFolder(Path("results")))
    assert Path("results/report.html").read_text("utf-8") == page
    with pytest.raises(lm.UserError, match=r"no task boolq.*--plugin"):
        evaluate("boolq")
    lm.evaluate(trained_run, "lambada", demo=True, out="results")
    stored = json.loads(Path("results/results.json").read_text())
    assert [r["task"] for r in stored if "set_aside" not in r] == ["boolq", "sizes", "lambada"]


def test_what_other_code_judged_is_set_aside(forget, monkeypatch):
    monkeypatch.setattr("lm.api.evaluation.write_reports", lambda _: None)
    for name, code in (("first", BOOLQ), ("second", BOOLQ + "# changed")):
        forget()
        registry.load_plugin(str(write(f"{name}.py", code)))
        lm.evaluate(as_model(name, uniform_engine()), "boolq", data_dir="data", out="out")
    stored = json.loads(Path("out/results.json").read_text())
    assert [result["model"] for result in stored if "set_aside" in result] == ["first"]


@pytest.mark.slow
def test_a_run_logs_it_and_opens_without_it(forget):
    registry.load_plugin(str(write("boolq.py", BOOLQ)))
    run = train_quickly(log__tasks="boolq", log__tasks_every=2, log__data_dir="data", stop_at=2)
    assert column(run.path, "boolq/acc")[-1] in (0, 25, 50, 75, 100)
    forget()
    assert lm.load(run.path).name == run.path.name


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('task("boolq")', 'task("piqa")', "lm has one already"),
        ("data = ", "table = ", "must set `data`"),
        ('("passage", "question", "answer")', '"passage"', "must list the `columns`"),
        ("title = ", "name = ", "also has the name Yes or no"),
    ],
)
def test_a_faulty_one_is_refused_as_it_loads(old, new, message):
    with pytest.raises(lm.UserError, match=message):
        registry.load_plugin(str(write("boolq.py", BOOLQ.replace(old, new))))
