"""What is meant to be passed on holds no absolute path."""

import json
import shutil
from pathlib import Path

import pytest

import lm
from lm.config.portable import portable, portable_names
from lm.evaluation.datasets import DEMO_FOLDER
from tests.helpers import QUICK, edit_json, prose, write, write_rows
from tests.outputs import files_holding


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("/home/ann/notes/", "notes"),
        ("~/notes/**/*.md", "notes/**/*.md"),
        ("/home/ann/run/checkpoints/20", "run/checkpoints/20"),
        ("/home/ann/a.fr and /home/ann/a.en", "a.fr and a.en"),
        ("hf:/home/ann/set:en", "hf:set:en"),
        ("hf:owner/name", "hf:owner/name"),
        ("data/notes", "data/notes"),
    ],
)
def test_an_absolute_path_keeps_what_names_it(name, short):
    assert portable(name) == portable(short) == short


def test_files_of_one_name_stay_apart():
    names = ["/home/ann/a/x/train", "/home/ann/b/x/train", "train", "/home/ann/val"]
    assert list(portable_names(names).values()) == ["a/x/train", "b/x/train", "train", "val"]


@pytest.mark.slow
def test_no_output_holds_the_paths_that_it_was_made_from(capsys):
    home, out = Path("private-home").absolute(), Path("out").absolute()
    texts = [write(home / name / "text.txt", prose(400, name)) for name in "ab"]
    shutil.copytree(DEMO_FOLDER, home / "benchmarks")
    write_rows(home / "quiz.jsonl", [{"q": "the cat", "a": "sat"}, {"q": "a dog", "a": "ran"}])
    keys = {"kind": "generation", "data": str(home / "quiz.jsonl"), "prompt": "{q}", "answer": "a"}
    task = write(home / "quiz.toml", "\n".join(f'{key} = "{v}"' for key, v in keys.items()))
    run, base, tuned = (home / name for name in ("run", "base", "tuned"))
    settings = {"model.context": 64, "model.width": 32, "checkpoint.every": 3}
    lm.train(data=texts, out=run, overrides=QUICK | settings, devices=1)
    lm.export(run, base)
    settings = {"lora.rank": 2, "train.steps": 2, "train.batch_size": 4, "data.val": str(texts[1])}
    settings |= {"log.tensorboard": True, "log.data_dir": str(home / "benchmarks")}
    lm.train(init=base, data=texts[0], out=tuned, overrides=settings, devices=1)
    lm.train(branch=run / "checkpoints/3", out=home / "branch", stop_at=4, devices=1)

    options = {"data_dir": home / "benchmarks", "overlap": texts, "out": out / "results"}
    for step in (3, 6, 6):
        lm.evaluate([run / f"checkpoints/{step}", base], ["lambada", task], devices=1, **options)
        if step == 3:  # as an earlier release stored it
            source = str(run / "checkpoints/3")
            edit_json(out / "results/curves.json", "0.protocol.model_source", source)
    results = json.loads((out / "results/results.json").read_text())
    assert {result["model"] for result in results} == {"run@3", "run@6", "base"}
    assert "Reused" in capsys.readouterr().err

    lm.export(tuned, out / "adapter", adapter=True)
    lm.export(tuned, out / "merged")
    lm.export(run, out / "exported", results=out / "results")
    lm.export(run, out / "run.gguf")
    for kind in ("html", "svg"):
        lm.report([run, tuned, home / "branch"], out=out / f"report.{kind}")
        lm.attention(run / "checkpoints/6", "the cat", out=out / f"attention.{kind}")
    scores = [lm.score(run, sources, devices=1) for sources in (None, texts)]
    write(out / "scores.json", json.dumps(scores))
    shutil.copytree(tuned / "tensorboard", out / "tensorboard")
    assert not files_holding([home.name, str(out)], "out")
    assert all(name in (out / "report.html").read_text() for name in ("a/text.txt", "b/text.txt"))
