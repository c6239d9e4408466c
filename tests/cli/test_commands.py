import io
import json
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from lm.cli import process
from tests.helpers import QUICK, ROOT, as_arguments, finish, prose, start, write

ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
UNICODE = "café 日本語 🙂"


@pytest.mark.slow
def test_train_then_the_commands_that_it_suggests():
    write("my notes/a.txt", prose(600) + UNICODE)
    arguments = as_arguments(QUICK | {"data.tokenizer": "bpe:280", "train.sample_prompt": "def"})
    out, err = finish(
        start(
            "train.py",
            *arguments,
            "--data",
            "my notes",
            "--devices",
            2,
            PYTHONPROFILEIMPORTTIME="1",
        )
    )
    assert "Validation loss at step 6" in out and "A sample" in out
    assert "Devices: 2 x cpu" in err and "| datasets\n" not in err
    assert Path("runs/tiny-my-notes/checkpoints/6").is_dir()

    sample, zeroshot, report = (shlex.split(line)[1:] for line in out.splitlines()[-3:])
    assert "report.html" in finish(start("lm", *report[2:]))[0]
    assert "<b>def</b>" in Path("report.html").read_text("utf-8")
    assert finish(start(*sample))[0].startswith("def")
    table, _ = finish(start(*zeroshot))
    assert "model-written" in table and "not a benchmark" in table
    tasks = [result["task"] for result in json.loads(Path("results/demo/results.json").read_text())]
    assert tasks == ["coqa", "wmt14_fr_en", "cnn_dailymail", "nq_open", "lambada"]


@pytest.mark.slow
def test_an_ascii_locale_changes_nothing(lm, trained_run):
    sample = ("sample", trained_run, UNICODE, "--seed", 0, "--max-tokens", 9)
    prepare = ("prepare", write("é.txt", UNICODE), "--tokenizer", "char", "--json", "--out")
    assert finish(start("lm", *sample, **ASCII_LOCALE))[0] == lm(*sample)[1]
    assert finish(start("lm", *prepare, "a", **ASCII_LOCALE))[0] == lm(*prepare, "b")[1]


@pytest.mark.slow
def test_a_closed_pipe_is_no_error(trained_run):
    running = start("sample.py", trained_run, "the", "--max-tokens", 10**6, "--temperature", 0)
    assert running.stdout.read(10).startswith("the")  # long before the sample could be whole
    running.stdout.close()
    assert "Traceback" not in (err := running.stderr.read()) and "Error" not in err
    running.wait()


def test_json_samples_from_a_file(lm, trained_run):
    prompts = write("prompts.txt", "the\na dog\n")
    status, out, _ = lm(
        "sample",
        trained_run,
        "--prompts",
        prompts,
        "--num-samples",
        2,
        "--max-tokens",
        5,
        "--top-k",
        5,
        "--json",
    )
    rows = [json.loads(line) for line in out.splitlines()]
    assert status == 0 and [row["prompt"] for row in rows] == ["the", "the", "a dog", "a dog"]
    assert set(rows[0]) == {"prompt", "text", "tokens", "finish_reason", "tokens_per_second"}
    assert bytes(rows[0]["tokens"]).decode() == rows[0]["text"]


@pytest.mark.slow
def test_a_prompt_from_a_pipe_or_an_interactive_session(lm, trained_run, monkeypatch):
    options = ("--temperature", 0, "--max-tokens", 5)
    expected = [lm("sample", trained_run, text, *options)[1] for text in ("é\nthe", "the", "a")]
    running = start("sample.py", trained_run, *options, piped=True, **ASCII_LOCALE)
    running.stdin.buffer.write("é\r\nthe\r\n".encode("utf-16"))
    assert finish(running)[0] == expected[0]

    monkeypatch.setattr(sys, "stdin", io.StringIO("the\na\n"))
    assert lm("sample", trained_run, "-i", *options)[:2] == (0, "".join(expected[1:]))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"the\na\n")))
    rows = lm("sample", trained_run, "--prompts", "-", "--logprobs", *options)[1].splitlines()
    assert [len(json.loads(row)["logprobs"]) for row in rows] == [5, 5]


@pytest.mark.slow
def test_ctrl_c_ends_a_sample_but_not_an_interactive_session(trained_run):
    endless = ("--max-tokens", 10**6, "--temperature", 0)
    plain, session = (
        start("sample.py", trained_run, mode, *endless, piped=True) for mode in ("the", "-i")
    )
    session.stdin.write("the\n")
    session.stdin.flush()
    for running, status in ((plain, 130), (session, 0)):
        assert running.stdout.read(10).startswith("the")
        running.send_signal(signal.SIGINT)
        assert "Traceback" not in finish(running, status)[1]


@pytest.mark.parametrize("status", [0, 130])
def test_after_ctrl_c_a_command_leaves_without_freeing_what_xla_may_still_use(status):
    program = f"""
import atexit, contextlib, signal, sys
from lm.cli.process import run

def command():
    with contextlib.suppress(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
        print("not interrupted")
    print("kept", end="")
    sys.exit({status})

atexit.register(print, "freed")
run(command)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (status, "kept")


def test_a_task_prints_only_its_answer(lm, trained_run):
    passage = write("passage.txt", "The cat sat.\r\n".encode("utf-8-sig"))
    arguments = ("sample", trained_run, "Who?", "--task", "answer")
    from_file = lm(*arguments, "--passage-file", passage)[1]
    as_json = json.loads(lm(*arguments, "--passage", "The cat sat.", "--json")[1])
    assert from_file == as_json["text"] + "\n" and "Who?" not in from_file


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train small", "--data"),
        ("train --data missing.txt", "missing.txt"),
        ("train --data a.txt b.txt c.txt", "its own --data"),
        ("train model.widht=3", "model.width"),
        ("train --data a.txt", "at least 129"),
        ("train --data a.txt --devices 9", "9 devices"),
        ("train --data a.txt --out gs://bucket/run", "--mirror"),
        ("train finetune --data a.txt", "--init gpt2"),
        ("train --data a.txt --hosts 2", "together"),
        ("train --data a.txt --hosts 2 --host-id 2 --coordinator 127.0.0.1:1", "--host-id must"),
        ("train --data a.txt --hosts 2 --host-id 0 --coordinator 127.0.0.1", "ADDRESS:PORT"),
        ("train --data a.txt parallel.tensor=2", "parallel.mode=mesh"),
        ("train --data a.txt parallel.mode=mesh parallel.tensor=3", "must divide"),
        ("train --data a.txt train.attention=cudnn", "NVIDIA"),
        (
            "train --data a.txt log.tasks=piqa log.data_dir=demo",
            "log.data_dir=demo has no examples",
        ),
        ("zeroshot runs/none --tasks coqa piqa", "commas"),
        ("sample runs/none hi --task translate --from French", "two languages"),
        ("sample runs/none hi --passage text", "--task answer"),
        ("sample runs/none hi --min-p 2", "min-p"),
        ("sample runs/none hi --max-tokens 0", "max-tokens"),
        ("sample runs/none hi --seed -1", "seed"),
        ("sample runs/none hi --system brief", "needs --chat"),
        ("sample runs/none hi --chat --task answer", "not both"),
        ("sample runs/none hi --beams 2 --top-p 0.5", "--top-p"),
        ("export runs/none .", "not empty"),
        ("attention runs/none hi --out maps.pdf", ".html, .png"),
        ("attention runs/none hi --out a.txt/maps.html", "no folder"),
        ("report runs/none", "does not exist"),
        ("report .", "holds none"),
        ("sample runs/none", "does not exist"),
        ("sample runs/none --temperature nan", "temperature"),
        ("zeroshot runs/none --demo --tasks piqa", "does not exist"),
        ("prepare a.txt --out a.txt/store", "a.txt"),
        ("prepare a.txt --out store --max-tokens lots", "max_tokens"),
        ("prepare a.txt --out store --encoding klingon", "klingon"),
    ],
)
def test_a_mistake_exits_with_two_and_a_message(lm, arguments, message):
    write("a.txt", "a short text")
    status, out, err = lm(*arguments.split())
    assert (status, out) == (2, "") and message in err.splitlines()[-1]


def test_a_terminal_is_not_sent_control_codes():
    assert process.escape("a\x1b[2J\tb\n") == "a\\x1b[2J\tb\n"
