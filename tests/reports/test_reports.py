import csv
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

import lm
from lm.reports import glossary
from lm.reports.demo_table import format_demo_table
from lm.reports.figure import draw_figure
from lm.reports.table import DEMO_NOTICE, format_table
from tests.helpers import GPT2, MODERN, as_model, make_engine, write, write_rows

MARKUP = "</dd><script>alert(1)</script>"
NAMES = ["=1+1 $x$ <b>", "_plain"]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def evaluation(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    write_rows(folder / "d.jsonl", [{"q": MARKUP, "a": f"{MARKUP} too", "b": "no"}] * 2)
    task = 'data = "d.jsonl"\nprompt = "{q}"\nanswer = "a"\n'
    task += f'description = "About {MARKUP}."\n'
    own = [
        write(folder / "write.toml", task + 'kind = "generation"\nmax_tokens = 4'),
        write(folder / "pick.toml", task + 'kind = "choice"\nchoices = ["a", "b"]'),
    ]
    models = [as_model(name, make_engine(c)) for name, c in zip(NAMES, (GPT2, MODERN), strict=True)]
    tasks = ["coqa", "cnn_dailymail", "lambada", *own]
    return lm.evaluate(models, tasks, demo=True, out=folder / "out"), folder / "out"


def test_the_page_stands_alone_and_keeps_text_as_text(evaluation):
    page = Page((evaluation[1] / "report.html").read_text("utf-8"))
    assert not page.tags & {"script", "b", "link"}
    assert all(link.startswith(("data:", "#")) for link in page.links)
    for text in (f"{MARKUP} too", NAMES[0], DEMO_NOTICE, "the postman", f"About {MARKUP}."):
        assert text in page.text


def test_the_page_explains_its_words(evaluation):
    results, folder = evaluation
    text = Page((folder / "report.html").read_text("utf-8")).text
    for result in results:
        assert glossary.task_words(result).about in text
        assert all(glossary.METRICS[name].about in text for name in result["metrics"])
        assert all(glossary.BASELINES[name][1] in text for name in result["baselines"])
    assert "Radford et al., 2019" in text and "95% interval is the range" in text
    assert not [key for key in ("rouge_mean", "last_token_acc", "model_fingerprint") if key in text]


def test_the_csv_has_every_score_and_no_formula(evaluation):
    results, folder = evaluation
    with (folder / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert not [cell for row in rows for cell in row.values() if cell.startswith("=")]
    found = [(r["task"], r["metric"], float(r["value"])) for r in rows if r["kind"] == "score"]
    assert found == [(r["task"], *item) for r in results for item in r["metrics"].items()]
    assert {row["kind"] for row in rows} == {"score", "baseline", "difference", "source"}


def test_the_figure_puts_each_model_at_its_size_and_score(evaluation):
    results, folder = evaluation
    figure = draw_figure(results)
    reading, summary, _, write, pick = figure.axes
    for axes, task, metric in ((reading, "coqa", "f1"), (summary, "cnn_dailymail", "rouge_mean")):
        drawn = {tuple(point) for line in axes.lines for point in line.get_xydata()}
        assert {
            (r["parameters"], r["metrics"][metric]) for r in results if r["task"] == task
        } <= drawn
    assert write.get_title().startswith("write") and pick.texts[0].get_text() == "chance"
    assert {text.get_text() for text in summary.texts} == {"lead-3", "random-3"}
    legend = [text.get_text() for text in figure.legends[0].texts]
    assert legend[:2] == NAMES and any(text.startswith("no hint") for text in legend)
    assert (folder / "figure.png").read_bytes().startswith(b"\x89PNG")
    assert ElementTree.parse(folder / "figure.svg").getroot().tag.endswith("svg")


def test_the_table_gives_sizes_intervals_and_the_demo_notice(evaluation):
    results, _ = evaluation
    table = format_table(results)
    low, high = results[1]["intervals"]["rouge1"]
    line = next(line for line in table.splitlines() if "rouge1" in line)
    assert line.endswith(f"{low:.2f} to {high:.2f}") and " 3 " in line
    assert re.search(r"perplexity +\S+  n/a", table)
    assert "too few examples for an interval of perplexity." in table
    assert table.count("baseline: lead-3") == 1 and table.endswith(DEMO_NOTICE)


def test_the_demos_table_has_a_row_for_each_task_and_one_caveat(evaluation):
    demos = [result for result in evaluation[0] if result["protocol"]["demo"]]
    heading, reading, summary, last_word, blank, *caveat = format_demo_table(demos).splitlines()
    assert all(name in heading for name in NAMES) and not blank
    assert reading.startswith("Reading comprehension") and last_word.endswith("right answers")
    summaries = [result for result in demos if result["task"] == "cnn_dailymail"]
    scores = [f"{result['metrics']['rouge_mean']:.0f}" for result in summaries]
    assert summary.split()[:4] == ["Summarization", "3", *scores]
    floor = summaries[0]["baselines"]["random-3"]["metrics"]["rouge_mean"]
    assert summary.endswith(f"(3 random sentences: {floor:.0f})")
    assert "not a benchmark" in caveat[0] and "".join(caveat).count(".") == 1
