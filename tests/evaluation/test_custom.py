import pytest

import lm
from lm.evaluation.datasets import load_benchmarks
from lm.evaluation.prompts import Query
from lm.evaluation.task import Case, TaskOptions
from lm.evaluation.tasks.answering import Question
from lm.evaluation.tasks.custom import fill, read_task
from lm.inference.requests import Generation
from lm.ingest.readers.rows import Row
from tests.helpers import ROOT, as_model, read_rows, uniform_engine, write, write_rows

CHOICE = (
    'kind = "choice"\ndata = "d.csv"\nprompt = "{q}"\nchoices = ["a", "b", "c"]\nanswer = "key"\n'
)
GENERATION = 'kind = "generation"\ndata = "d.csv"\nprompt = "Q: {q}\\nA: "\nanswer = "a"\n'


def evaluate(definition, context=64, **options):
    model = as_model("uniform", uniform_engine(context))
    [result] = lm.evaluate(model, write("tasks/mine.toml", definition), out="out", **options)
    return result, read_rows("out/predictions/uniform/mine.jsonl")


@pytest.fixture(autouse=True)
def no_reports(monkeypatch):
    monkeypatch.setattr("lm.api.evaluation.write_reports", lambda _: None)


def test_templates_are_not_code():
    row = Row({"a": "{b}", "b": "no"}, "here")
    assert fill("{a} {{a}} {{ 7*7 }} %s $a", row) == "{b} {a} { 7*7 } %s $a"
    for template in ("{a.__class__}", "{a!r}", "{a[0]}"):
        with pytest.raises(lm.UserError, match="no column"):
            fill(template, row)


@pytest.mark.parametrize("stride", [None, 1, 3])
def test_a_uniform_model_has_known_perplexities_at_any_stride(stride):
    write_rows("tasks/d.jsonl", [{"text": "ab cd"}])
    result, _ = evaluate('kind = "perplexity"\ndata = "d.jsonl"', context=4, stride=stride)
    expected = {"token_perplexity": 256, "word_perplexity": 1_048_576, "bits_per_byte": 8}
    assert result["metrics"] == pytest.approx(expected, rel=1e-4)


def test_a_perplexity_too_large_for_json_is_null():
    write_rows("tasks/d.jsonl", [{"text": "x" * 200}, {"text": "y" * 200}])
    result, _ = evaluate('kind = "perplexity"\ndata = "d.jsonl"')
    assert result["metrics"]["word_perplexity"] is result["intervals"]["word_perplexity"] is None


@pytest.mark.parametrize(
    ("labels", "keys"), [("", ("no", "Maybe")), ('labels = ["A", "B", "C"]', "bC")]
)
def test_choices_by_text_or_by_label(labels, keys):
    write("tasks/d.csv", "Q;A;B;C;Key\nOne?;yes;no;;{}\nTwo?;yes;no;maybe;{}\n".format(*keys))
    result, predictions = evaluate(CHOICE + labels)
    assert [(p["choice"], p["gold"]) for p in predictions] == [(1, 1), (1, 2)]  # the shortest wins
    assert result["metrics"]["acc"] == 50
    assert result["baselines"]["chance"]["metrics"]["acc"] == pytest.approx(
        100 * (1 / 2 + 1 / 3) / 2
    )


@pytest.mark.parametrize("metric", ["exact_match", "bleu", "rouge"])
def test_generation_with_examples(metric):
    write("tasks/d.csv", "q,a\nWho?,me\n" + "x" * 99 + ",you\n")
    write("tasks/e.csv", "q,a\nWhy?,so\n")
    extra = f'examples = "e.csv"\nshots = 1\nmax_tokens = 2\nmetric = "{metric}"'
    result, (first, long) = evaluate(GENERATION + extra)
    assert first["prompt"] == "Q: Why?\nA: so\n\nQ: Who?\nA:"
    assert long["prompt"] == "Q: " + "x" * 56 + "\nA:"
    assert next(iter(result["metrics"])).startswith(metric)


@pytest.mark.parametrize("metric", ["exact_match", "bleu", "rouge"])
def test_any_accepted_answer_is_perfect_in_its_own_script(metric):
    write("d.csv", 'q,a\n1,"[""猫在睡觉。"", ""小狗在花园里吃饭。""]"\n')
    task = read_task(write("t.toml", GENERATION + f'metric = "{metric}"'))
    [benchmark] = load_benchmarks([task], TaskOptions(), None, None)
    answer = Generation("小狗在花园里吃饭。", [], 0, "stop")
    prediction = benchmark.task.judge(benchmark.cases[0], [Query(None, "")], [answer])
    assert {round(each.value) for each in benchmark.task.measure([prediction]).values()} == {100}
    assert "Unicode words" in benchmark.protocol["words"]
    if metric == "bleu":
        assert "nrefs:2|case:mixed|eff:no|tok:zh" in benchmark.protocol["signatures"]["bleu"]


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        (GENERATION + r"stop = '\n'", "only between double quotes"),
        ('kind = "choise"', "Did you mean choice"),
        (GENERATION + "max_token = 3", "Did you mean max_tokens"),
        (GENERATION.replace('answer = "a"', ""), "answer is missing"),
        (GENERATION.replace("{q}", "{question}"), r"d.csv, line 2: there is no column question"),
        (GENERATION.replace("{q}", "q"), "names no column"),
        (GENERATION.replace("d.csv", "gone.csv"), "gone.csv"),
        (GENERATION + "shots = 2", "examples"),
        (GENERATION + 'examples = "d.csv"', "gives away answers"),
        (GENERATION.replace("{q}", "{q} {A}"), "gives away the answer"),
        (GENERATION + 'name = "../up"', "name"),
        (GENERATION + 'name = "coqa"', "built-in"),
        (CHOICE, r"line 2: key is '1'.*labels"),
    ],
)
def test_a_faulty_task_is_named(definition, message):
    write("tasks/d.csv", "q,a,b,c,key\nOne?,x,y,z,1\n")
    with pytest.raises(lm.UserError, match=message):
        evaluate(definition)


@pytest.mark.parametrize(("normalize", "expected"), [("plain", [0, 0, 0, 1]), ("squad", [1] * 4)])
def test_only_squads_normalisation_drops_signs_and_articles(normalize, expected):
    task = read_task(write("t.toml", GENERATION + f'normalize = "{normalize}"'))
    pairs = [("", "A"), ("5", "-5"), ("C", "C++"), (" paris.", "Paris")]
    cases = [
        (Case(0, Question("q", [gold]), (), TaskOptions()), Generation(text, [], 0, "stop"))
        for text, gold in pairs
    ]
    assert [
        task.judge(c, [Query(None, "")], [answer])["exact_match"] for c, answer in cases
    ] == expected


def test_a_long_passage_is_cut_and_its_question_is_kept():
    write("tasks/d.csv", "p,q,a\n" + "x" * 99 + ",Who?,me\n")
    _, [prediction] = evaluate(GENERATION.replace("Q: {q}", "{p} Q: {q}"))
    assert prediction["prompt"] == "x" * 21 + " Q: Who?\nA:"


def test_the_manuals_example_runs():
    blocks = (ROOT / "docs" / "tasks.md").read_text("utf-8").split("```")
    write("tasks/capitals.csv", next(b[4:] for b in blocks if b.startswith("csv\n")))
    result, _ = evaluate(next(b[5:] for b in blocks if b.startswith("toml\n")))
    assert result["examples"] == 2
