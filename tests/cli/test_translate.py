"""An encoder-decoder under each command."""

import csv
import json
from pathlib import Path

import pytest
import sacrebleu

import lm as api
from lm.exchange.models import find_model
from tests.helpers import QUICK_PAIRS, as_arguments, read_rows, write, write_pairs, write_rows

pytestmark = pytest.mark.slow  # They need a translator, which takes 600 steps to train.
PAIRS = {"un chat dort": "NAPS CAT A", "été": "SUN", "chat un été dort": "NAPS SUN A CAT"}


@pytest.mark.parametrize("options", [[], ["--beams", 4], ["--raw"]], ids=str)
def test_sample_prints_the_translation_alone(lm, translator, options):
    assert lm("sample", translator, " un chat dort ", *options)[:2] == (0, "NAPS CAT A\n")


def test_a_file_is_translated_line_for_line(lm, translator):
    write("a.fr", "\nun chat dort\r\n\r\nété\r\nchat un\rété dort")
    out = lm("sample", translator, "--prompts", "a.fr", "--beams", 2)[1]
    expected = "\nNAPS CAT A\n\nSUN\nNAPS SUN A CAT\n"
    assert out == expected
    out = lm("sample", translator, "--prompts", "a.fr", "--json")[1]
    assert [json.loads(line)["text"] for line in out.splitlines()] == expected.splitlines()
    write("a.fr", "un\n" * 300 + "un " * 40)
    status, out, err = lm("sample", translator, "--prompts", "a.fr")
    assert (status, out) == (2, "") and "Line or row 301: " in err


def test_a_pipe_is_translated_line_for_line(lm, translator, monkeypatch):
    for arguments, lines in (([], 3), (["-"], 1)):
        with open(write("a.fr", "un chat dort\n\nété\n")) as piped:
            monkeypatch.setattr("sys.stdin", piped)
            out = lm("sample", translator, *arguments)[1]
        assert len(out.splitlines()) == lines and (arguments or out == "NAPS CAT A\n\nSUN\n")


def test_the_name_of_a_file_is_not_translated(lm, translator):
    status, _, err = lm("sample", translator, write("a.fr", "un chat"))
    assert status == 2 and "write --prompts a.fr" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.fr", "a.en"], "write --pairs before them"),
        (["--pairs", "a.tsv", "--out", "run"], "takes two files, not --out"),
    ],
)
def test_pairs_that_are_given_wrongly_are_explained(lm, arguments, message):
    status, _, err = lm("train", "translator", *arguments)
    assert status == 2 and message in err


def test_it_is_greedy_unless_told_how_to_draw(translator):
    model = api.load(translator)
    assert len({sample.text for sample in model.sample("un dort", num_samples=30)}) == 1
    drawn = model.sample("un dort", num_samples=30, temperature=2, seed=0)
    assert len({sample.text for sample in drawn}) > 1
    right, wrong = model.score([("un chat \n", "CAT A\n"), ("chat un", "CAT A")])
    assert right.greedy and right.logprob > wrong.logprob + 2


def test_score_gives_sacrebleus_scores(lm, translator):
    sources, targets = write_pairs(30, "test", seed=1)
    write(targets, Path(targets).read_text().replace("SUN A", "A SUN"))
    options = ["--pairs", sources, targets, "--generate", "--beams", 4, "--json"]
    found = json.loads(lm("score", translator, *options)[1])["seen"]  # The language is tiny.
    made = [each["generation"] for each in found["generations"]]
    references = [[each["references"][0] for each in found["generations"]]]
    assert 50 < found["bleu"] < 100
    assert found["bleu"] == pytest.approx(sacrebleu.corpus_bleu(made, references).score)
    assert found["chrf"] == pytest.approx(sacrebleu.corpus_chrf(made, references).score)
    own = json.loads(lm("score", translator, "--json")[1])
    logged = read_rows(translator / "metrics.jsonl")[-1]
    assert own["loss"] == pytest.approx(logged["val_loss"], abs=1e-4)
    assert own["tokens"] == logged["val_tokens"]


def test_zeroshot_marks_it_as_supervised_and_needs_no_examples(lm, translator):
    rows = [{"translation": {"fr": fr, "en": en}} for fr, en in PAIRS.items()]
    write_rows("data/wmt14_fr_en/test.jsonl", rows)
    status, out, _ = lm("zeroshot", translator, "--data-dir", "data")
    assert status == 0 and "toy (supervised)" in out and "few-shot" not in out
    [result] = json.loads(Path("results/results.json").read_text())
    assert result["metrics"]["bleu"] == pytest.approx(100)
    assert (result["protocol"]["setting"], result["protocol"]["shots"]) == ("supervised", 0)
    assert "toy (supervised)" in Path("results/report.html").read_text("utf-8")
    with open("results/results.csv", encoding="utf-8-sig") as file:
        assert {row["setting"] for row in csv.DictReader(file)} == {"supervised"}


def test_beside_a_language_model_it_takes_only_translation(translator, trained_run):
    write("pairs.csv", "fr,en\n" + "".join(f"{fr},{en}\n" for fr, en in PAIRS.items()))
    task = 'kind = "generation"\ndata = "pairs.csv"\nprompt = "F{{r}}: {fr}\\nE:"\nanswer = "en"\n'
    tasks = ["wmt14_fr_en", "lambada", write("own.toml", task + 'metric = "bleu"')]
    results = api.evaluate([translator, trained_run], tasks, demo=True, out="results")
    wmt, lambada, own, theirs, *_ = results
    assert (
        wmt["protocol"]["setting"] == "supervised" and "few-shot" in theirs["protocol"]["setting"]
    )
    assert "only translates" in lambada["not_run"] and "toy" in theirs["versus"]
    assert own["metrics"]["bleu"] == pytest.approx(100)


@pytest.mark.parametrize("kind", ["html", "png", "svg"])
def test_attention_shows_its_own_translation(lm, translator, kind):
    status, out, _ = lm("attention", translator, "un chat dort", "--out", f"a.{kind}")
    assert status == 0 and out.endswith("NAPS CAT A\n")
    if kind != "png":
        text = Path(f"a.{kind}").read_text("utf-8").replace("&#39;", "'")
        assert all(
            t in text for t in ("Cross-attention", "encoder's attention", "decoder's", "NAPS")
        )


def test_an_export_imports_again_with_the_same_translations(lm, translator):
    assert "MarianMTModel" in lm("export", translator, "exported")[2]
    assert [sample.text for sample in api.load("exported").sample(PAIRS)] == [*PAIRS.values()]
    assert "AutoModelForSeq2SeqLM" in Path("exported/README.md").read_text()
    api.export("exported", "again")
    for name in ("model.safetensors", "tokenizer.json", "config.json"):
        assert Path("again", name).read_bytes() == Path("exported", name).read_bytes()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["sample", "--chat"], "cannot chat"),
        (["sample", "un", "--task", "summarize"], "cannot summarize"),
        (["sample", " "], "needs a text to translate"),
        (["sample", "un " * 40], "the encoder reads at most 31"),
        (["score", "a.txt"], "give --pairs SOURCES TARGETS"),
        (
            ["zeroshot", "--tasks", "lambada", "--demo"],
            "only translates, so it cannot take lambada",
        ),
        (["zeroshot", "--demo", "--shots", 2], "takes no solved examples"),
        (["export", "a.gguf"], "llama.cpp runs no Marian"),
        (["attention", "un", "--out", "a.png", "--target", "A " * 40], "The target has"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_it_cannot_do_is_refused(lm, translator, command, message):
    write("a.txt", "some prose")
    status, _, err = lm(command[0], translator, *command[1:])
    assert status == 2 and message in err


@pytest.mark.parametrize("flags", [[], ["--seq2seq"]], ids=str)
def test_a_store_trains_with_samples_tasks_and_a_report(lm, flags):
    lm("prepare", "--pairs", *write_pairs(60), "--tokenizer", "bytes", "--out", "store", *flags)
    watching = [
        "log.sample_every=3",
        "log.tasks=wmt14_fr_en",
        "log.tasks_every=3",
        "log.data_dir=demo",
    ]
    settings = [*as_arguments(QUICK_PAIRS), *watching, "--devices", 1]
    status, out, err = lm("train", "translator", "--data", "store", *settings, "--out", "run")
    assert status == 0 and "A sample" in out and "Warning" not in err
    assert "wmt14_fr_en/bleu" in read_rows("run/metrics.jsonl")[-1]
    assert lm("report", "run")[0] == 0
    assert lm("export", "run", "exported")[0] == 0
    assert find_model("exported").template.both == find_model("run").template.both
