"""Labelled texts: reading them, packing them, learning from them, and scoring."""

import json
import re
import shutil
from collections import Counter
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lm
from lm.config.data import DataConfig
from lm.config.schema import Config
from lm.data.formats.label_rows import deal, in_order, with_labels
from lm.data.formats.labels import Labels
from lm.data.prepare import prepare_corpus
from lm.evaluation.classification import summarise
from lm.experiments.histories import by_seed, read_histories
from lm.objectives import objective_of
from lm.reports.curves import draw_curves
from lm.runs.folder import RunFolder
from lm.tokenizer.bpe import byte_tokenizer
from lm.training.setup.resume import check_settings
from tests.helpers import (
    BERT,
    GPT2,
    MODERN,
    XLNET,
    column,
    prepare,
    random_run,
    reviews,
    saved,
    train_classifier,
    write,
    write_rows,
)

COLUMNS = {"column": "review", "label": "mood"}


def rows_of(store, **settings):
    settings |= {"train.objective": "classify", "train.batch_size": 8}
    config = with_labels(Config(model=BERT).changed(settings), store)
    return config, objective_of(config).datasets(store)


def unpacked(rows, config):
    for row in map(rows.__getitem__, range(len(rows))):
        assert len(row["tokens"]) <= config.sequence_length
        texts = np.split(row["tokens"], row["sizes"].cumsum()[:-1])
        for ids, label in zip(texts, row["labels"], strict=True):
            yield byte_tokenizer().decode(ids[1:-1]), config.model.labels[label]


def test_an_epoch_has_each_example_once_and_a_batch_exactly_its_size():
    train = [row | {"review": f"{row['review']}{n}"} for n, row in enumerate(reviews(400))]
    longer = [row | {"review": row["review"] * 4} for row in reviews(30, seed=1)]
    val = [str(write_rows("val.jsonl", longer))]
    config, datasets = rows_of(prepare(write_rows("a.jsonl", train), val=val, **COLUMNS))
    for rows, table in ((datasets.training, train), (datasets.validation[0].dataset, longer)):
        assert Counter(unpacked(rows, config)) == Counter(tuple(row.values()) for row in table)
    assert config.train.row_examples > 1 and config.train.row_examples * config.batch_rows == 8
    assert {len(row["labels"]) for row in datasets.training} == {config.train.row_examples}


@given(st.lists(st.integers(1, 99), min_size=1, max_size=60), st.integers(1, 9))
def test_dealing_fills_no_row_beyond_its_places(sizes, each):
    count = -(-len(sizes) // each)
    held = np.bincount(deal(np.array(sizes), count, each))
    assert len(held) == count and held.min() >= 1 and held.max() <= each


def test_long_texts_are_cut_with_a_warning():
    table = write_rows("a.jsonl", [*reviews(60), {"review": "x" * 500, "mood": "großartig"}])
    config, datasets = rows_of(prepare(table, **COLUMNS))
    everything = [datasets.training, datasets.validation[0].dataset]
    assert max(len(text) for rows in everything for text, _ in unpacked(rows, config)) == 62
    assert "cut to 64 tokens, the model's context. That cuts 1 of 61." in datasets.notes[-1]


def test_labels_are_counted_as_people_count():
    assert in_order(["10", "2", "b", "1", "a 10", "a 9"]) == ["1", "2", "10", "a 9", "a 10", "b"]


@pytest.mark.parametrize(
    ("train", "val", "message"),
    [
        ("a,x\nb,\nc,y", None, r"a.csv, line 3: the label is missing.*--skip-broken"),
        ("a,x\n ,y", None, "line 3: review is empty"),
        ("a,x\nb,x ", None, "Every training text has the label 'x'"),
        ("a,x\nb,x", "c,y", "Every training text has the label 'x'"),
        ("a,x\nb,y", "c,x\nd,z", "val.csv, line 3: the label 'z' was not seen in training"),
        ("a,x\nb,y", "b,y", "label 'y' is in the validation set too"),
        ("\n".join(f"a{n},{n}" for n in range(300)), None, "over 257 .*Is it the column of labels"),
        ("a,1\nb,2\nc,3", None, "No two rows have the same mood. Is it the column of labels"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_labels_that_cannot_be_learned(train, val, message):
    held_out = [str(write("val.csv", f"review,mood\n{val}\n"))] if val else []
    with pytest.raises(lm.UserError, match=message):
        prepare(write("a.csv", f"review,mood\n{train}\n"), val=held_out, **COLUMNS)


def test_a_missing_column_is_named():
    with pytest.raises(lm.UserError, match=r"no column mood .*Did you mean moods"):
        prepare(write("a.csv", "review,moods\na,x\n"), **COLUMNS)


def labelled(name, labels):
    rows = [{"review": f"{name} {n}", "mood": label} for n, label in enumerate(labels)]
    return str(write_rows(f"{name}.jsonl", rows))


def test_spellings_of_a_label_are_one_class_in_training_and_validation():
    train = ["1", 1.0, "01", "Yes", "yes", "yes", "caf\xe9", "cafe\u0301", "a  b", "a b\u200b", 10]
    val = labelled("val", ["+1.00", "YES", "CAF\xc9", "a\xa0b", "10.0"])
    config, datasets = rows_of(prepare(labelled("a", train), val=[val], **COLUMNS))
    assert config.model.labels == ("1", "10", "a  b", "caf\xe9", "yes")
    assert list(datasets.training.label_counts().values()) == [3, 1, 2, 2, 3]
    found = [label for _, label in sorted(unpacked(datasets.validation[0].dataset, config))]
    assert found == ["1", "yes", "caf\xe9", "a  b", "10"]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["NA", "null", "None", "#N/A", -1, "-1.0"], "line 5: the label 'NA' usually means"),
        ([0.25, 0.47], "4 different numbers.* '0.25', '0.47'"),
        ([n + 0.5 for n in range(10)], "12 different numbers"),
        (["1.1", "1.10"], "'1.1', '1.10' may be one number"),
    ],
    ids=["missing", "measured", "many", "codes"],
)
def test_doubtful_labels_stop_training_unless_the_model_names_them(labels, message):
    table, names = labelled("a", [0, 1, 0, 1, *labels]), ["0", "1", *map(str, labels)]
    with pytest.raises(lm.UserError, match=message):
        prepare(table, **COLUMNS)
    data = DataConfig(sources=[str(table)], tokenizer="bytes", **COLUMNS)
    assert prepare_corpus(Labels(data, known=tuple(names))).labels == tuple(names)
    if "NA" in labels:
        assert prepare(table, skip_broken=True, **COLUMNS).labels == ("0", "1")


def test_a_classifier_passes_its_classes_on_to_a_table_that_spells_them_otherwise():
    random_run("base", BERT.model_copy(update={"labels": ("none", "1")}), byte_tokenizer())
    overrides = {f"data.{key}": name for key, name in COLUMNS.items()}
    table = labelled("a", ["1.0", "None"] * 10)
    plan = lm.plan("classify", data=table, init="base", overrides=overrides)
    assert re.search(r"examples: 'none' \(\d+\), '1' \(\d+\)", plan)


def test_a_rare_label_is_never_held_out_altogether():
    rare = [{"review": f"text {n}", "mood": f"label {n}"} for n in range(100)]
    config, datasets = rows_of(prepare(write_rows("a.jsonl", rare + reviews(300)), **COLUMNS))
    assert len({label for _, label in unpacked(datasets.training, config)}) == 102
    assert "validation has no example of 'label 0', 'label 1', " in datasets.notes[2]


def test_the_plan_counts_each_labels_examples(monkeypatch):
    monkeypatch.setattr("lm.data.store.tokens._BLOCK_TOKENS", 7)
    rows, val = reviews(90), [{"review": "new", "mood": "großartig"}]
    store = prepare(write_rows("a.jsonl", rows), val=[str(write_rows("b.jsonl", val))], **COLUMNS)
    notes = rows_of(store)[1].notes
    for label, count in Counter(row["mood"] for row in rows).items():
        assert f"{label!r} ({count})" in notes[0]
    assert "no example of 'bad, sadly', so" in notes[2]


def test_the_scores_are_their_formulas():
    true, said = np.array([1] * 6 + [0] * 4), np.array([1, 1, 1, 1, 0, 0, 1, 0, 0, 0])
    scores = summarise(0.1 + 0.8 * np.eye(2)[said], true, ["no", "yes"])
    assert (scores["accuracy"], scores["f1"]) == pytest.approx((70, 100 * 8 / 11))
    assert scores["matthews"] == pytest.approx(100 * np.corrcoef(true, said)[0, 1])
    assert scores["loss"] == pytest.approx(-0.7 * np.log(0.9) - 0.3 * np.log(0.1))
    assert scores["commonest"] == {"label": "yes", "accuracy": 60, "f1": 75, "matthews": 0}
    assert all(low < scores[name] < high for name, (low, high) in scores["intervals"].items())


def test_it_learns_and_scores_as_it_validated(classifier):
    own = lm.score(classifier)
    assert own["loss"] == pytest.approx(column(classifier, "val_loss")[-1], abs=1e-5)
    rows = reviews(50, seed=5)
    found = lm.classify(classifier, [row["review"] for row in rows])
    assert [each["label"] for each in found] == [row["mood"] for row in rows]
    assert lm.score(classifier, write_rows("new.jsonl", rows))["accuracy"] == 100
    alone = lm.classify(lm.load(classifier), rows[7]["review"], batch_size=1)[0]
    assert alone["probabilities"] == pytest.approx(found[7]["probabilities"], abs=1e-5)


@pytest.mark.parametrize(("label", "why"), [("so-so", "was not seen"), ("NA", "means that")])
def test_scoring_takes_other_spellings_and_no_other_label(classifier, label, why):
    rows = [row | {"mood": row["mood"].upper()} for row in reviews(3)]
    table = write_rows("new.jsonl", [*rows, {"review": "a", "mood": label}])
    with pytest.raises(lm.UserError, match=f"line 4: the label '{label}' {why}"):
        lm.score(classifier, table)
    if label == "NA":
        assert lm.score(classifier, table, skip_broken=True)["examples"] == 3


def test_an_export_keeps_the_labels_the_answers_and_the_length_of_training(classifier):
    settings = Path(shutil.copytree(classifier, "run"), "config.json")
    record = json.loads(settings.read_text("utf-8"))
    record["train"]["sequence_length"] = 12
    write(settings, json.dumps(record))
    config = json.loads((lm.export("run", "out") / "config.json").read_text("utf-8"))
    assert config["id2label"] == {"0": "bad, sadly", "1": "großartig"}
    assert json.loads(Path("out/tokenizer_config.json").read_bytes())["model_max_length"] == 12
    expected = lm.classify(classifier, "a yum b cd")[0]["probabilities"]
    for model in (lm.load("run"), "out"):
        found = lm.classify(model, "a yum b cd zzz zzz zzz")[0]["probabilities"]
        assert found == pytest.approx(expected, rel=1e-4)
    assert "text-classification" in Path("out/README.md").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "rank"),
    [(GPT2, 0), (MODERN, 2), (BERT, 2), (XLNET, 0), (XLNET, 2)],
    ids=lambda v: getattr(v, "positions", v),
)
def test_each_family_learns_pairs_resumes_exactly_and_scores_as_it_validated(model, rank):
    base = random_run("base", model, byte_tokenizer())
    rows = [row | {"other": row["review"][::-1]} for row in reviews(100)]
    settings = {"lora__rank": rank, "data__second_column": "other"}
    for out, stop_at in (("whole", None), ("parts", 2), ("parts", None)):
        run = train_classifier("base", out, rows, stop_at, **settings)
    jax.tree.map(np.testing.assert_array_equal, saved("whole"), saved("parts"))
    assert lm.score("parts")["loss"] == pytest.approx(run.val_loss, abs=1e-4)
    trained = saved("whole")[1]["parameters"]
    assert "classifier.labels.embedding" in trained and "head_bias" not in trained
    if rank:
        assert not trained.keys() & base.keys()
    else:
        assert 0 < np.abs(trained["tokens.embedding"] - base["tokens.embedding"]).max() < 0.02
    before, after = (
        lm.classify(m, [("a", "b c")])[0] for m in ("whole", lm.export("whole", "out"))
    )
    assert before["probabilities"] == pytest.approx(after["probabilities"], abs=1e-4)
    with pytest.raises(lm.UserError, match="trained on pairs"):
        lm.classify("out", "a")
    with pytest.raises(lm.UserError, match="trained on pairs"):
        lm.classify("whole", "a")


@pytest.mark.slow
def test_a_classifier_takes_new_labels_and_a_run_refuses_to_change_its_own(classifier):
    rows = [row | {"mood": str(n % 3)} for n, row in enumerate(reviews(60))]
    train_classifier(classifier, "three", rows, stop_at=2)
    assert list(lm.classify("three", "a")[0]["probabilities"]) == ["0", "1", "2"]
    for names, message in (("xyz", "has the label 'x'"), ("102", "holds a different run")):
        renamed = [row | {"mood": names[int(row["mood"])]} for row in rows]
        with pytest.raises(lm.UserError, match=message):
            train_classifier(classifier, "three", renamed)


@pytest.mark.slow
def test_a_branch_keeps_the_columns_and_labels_and_packs_its_own_texts(classifier, capsys):
    branch = partial(lm.train, branch=classifier / "checkpoints/120", devices=1)
    longer = [row | {"review": row["review"].ljust(30, "a")} for row in reviews(60)]
    branch(data=write_rows("a.jsonl", longer), out="branch", overrides={"train.steps": 121})
    assert "are cut" not in capsys.readouterr().err
    assert lm.classify("branch", "a yum")[0]["label"] == "großartig"
    others = write_rows("b.jsonl", [row | {"mood": str(n % 2)} for n, row in enumerate(longer)])
    with pytest.raises(lm.UserError, match="has the label '0'"):
        branch(data=others, out="other", overrides={"train.steps": 121})


def test_a_plan_that_has_no_tokenizer_yet_counts_examples():
    overrides = {f"data.{key}": name for key, name in COLUMNS.items()}
    overrides |= {"train.objective": "classify", "train.epochs": 2, "train.batch_size": 10}
    table = write_rows("a.jsonl", reviews(100))
    assert "Plan: 18 steps" in lm.plan("bert-small", data=table, overrides=overrides)


def test_a_plan_refuses_to_resume_with_another_column(classifier):
    config = RunFolder(classifier).config()
    with pytest.raises(lm.UserError, match=r"data\.column was review and is now other"):
        check_settings(classifier, config, config.changed({"data.column": "other"}), 0)


@pytest.mark.parametrize(("epochs", "warns"), [(10, False), (11, True)])
def test_a_last_step_that_goes_beyond_the_epochs_brings_no_warning(classifier, epochs, warns):
    overrides = {f"data.{key}": name for key, name in COLUMNS.items()} | {"train.epochs": epochs}
    base, table = classifier.with_name("base"), write_rows("a.jsonl", reviews(100))
    assert ("memorise" in lm.plan("classify", data=table, init=base, overrides=overrides)) == warns


def test_a_report_gives_a_classifiers_loss_by_the_example(classifier):
    figure = draw_curves(by_seed(read_histories([classifier])), "steps")
    titles = [axes.get_title() for axes in figure.axes]
    assert "Validation loss, nats an example" in titles and "bits" not in "".join(titles)


def test_a_classifier_with_no_embedding_for_mask_exports_no_such_token():
    shape = BERT.model_copy(update={"vocab_size": 257, "labels": ("a", "b")})
    random_run("run", shape, byte_tokenizer())
    assert "[MASK]" not in (lm.export("run", "out") / "tokenizer.json").read_text("utf-8")
