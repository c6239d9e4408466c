import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants

import lm
from lm.data import builder
from lm.data.names import short_name
from lm.files import cache_folder
from lm.network.downloads import download
from lm.runs.folder import RunFolder
from tests.helpers import QUICK, ROOT, finish, prepare, start, texts_of
from tests.network.stand_in import parquet


def version(word, shards=2, rows=30):
    """The files of a data set, and its texts."""
    draw = random.Random(word)
    each = [[f"{word} {draw.randbytes(20).hex()}" for _ in range(rows)] for _ in range(shards)]
    files = {f"train-{n}.parquet": parquet(texts) for n, texts in enumerate(each)}
    return files, sorted(text for texts in each for text in texts)


def read(source, **options):
    return sorted(texts_of(prepare(source, **options)))


def test_a_revision_is_a_tag_or_a_commit_and_by_default_the_newest(remote):
    (first, old), (second, new) = version("old"), version("new")
    commit = remote.push("a/set", first, tag="v1")
    assert read("hf:a/set") == old
    remote.push("a/set", second)
    assert read("hf:a/set") == new
    for source in ("a/set@v1", "a/set@v1:default:train", "a/set:default@v1", f"a/set@{commit}"):
        assert read(f"hf:{source}") == old and short_name(f"hf:{source}") == "set"
    with pytest.raises(lm.UserError, match="no such revision"):
        read("hf:a/set@v9")


def test_a_cached_store_needs_no_hub(remote, monkeypatch):
    files, texts = version("old")
    remote.push("a/set", files)
    assert read("hf:a/set") == texts
    remote.refuse = lambda _: 503
    assert read("hf:a/set") == texts
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read("hf:a/set") == texts


def test_an_interrupted_build_ends_at_the_commit_that_it_began_with(remote, monkeypatch, capsys):
    def build():
        return prepare("hf:a/set")

    monkeypatch.setattr(builder, "JOB_CHARACTERS", 200)
    monkeypatch.setattr(builder, "SECONDS_BETWEEN_COMMITS", -1)
    (first, old), (second, new) = version("old"), version("new")
    commit = remote.push("a/set", first)
    remote.refuse = lambda request: 503 if "train-1" in request.path else None
    with pytest.raises(lm.UserError, match="busy"):
        build()
    remote.refuse = lambda _: None
    remote.push("a/set", second)
    store = build()
    assert sorted(texts_of(store)) == old and "Resuming after" in capsys.readouterr().err
    assert list(store.sources) == [f"hf:a/set#{commit}"]
    assert [source.name for source in store.by_source()] == ["hf:a/set"]
    assert sorted(texts_of(build())) == new


@pytest.mark.slow
def test_a_run_keeps_its_commit_even_once_its_store_is_gone(remote):
    def push(word):
        return [remote.push(f"a/{name}", version(word + name)[0]) for name in ("set", "val")]

    def train(out, **options):
        settings = QUICK | {"data.val": "hf:a/val"}
        lm.train(data="hf:a/set", out=out, overrides=settings, devices=1, **options)
        return RunFolder(Path(out))

    commits = push("old")
    first = train("run", stop_at=2).record().corpus["fingerprint"]
    push("new")
    shutil.rmtree(cache_folder(""))
    for run in (train("branch", branch="run/checkpoints/2", stop_at=3), train("run")):
        assert run.record().corpus["fingerprint"] == first
        data = run.config().data
        assert [source.partition("#")[2] for source in (*data.sources, *data.val)] == commits
    assert train("fresh", stop_at=1).record().corpus["fingerprint"] != first
    remote.refuse = lambda _: 503
    remote.requests.clear()
    train("fresh", stop_at=2)
    assert not remote.requests


@pytest.mark.parametrize("rows_a_group", [100, None])
def test_a_budget_fetches_little_more_than_it_reads(remote, monkeypatch, rows_a_group):
    monkeypatch.setattr("lm.network.datasets.BLOCK_BYTES", 1 << 16)
    texts = [random.Random(n).randbytes(200).hex() for n in range(10_000)]
    pages = {"data_page_size": 1 << 14, "write_batch_size": 32, "use_dictionary": False}
    file = parquet(texts, row_group_size=rows_a_group, **pages)
    remote.push("a/set", {"train.parquet": file})
    assert set(read("hf:a/set", max_tokens=401 * 200)) == set(texts[:200])
    assert remote.sent_bytes < len(file) / 5


def test_the_columns_and_filters_of_a_data_sets_card_apply(remote):
    config = {"config_name": "default", "data_files": "train.parquet", "columns": ["text"]}
    card = f"---\nconfigs: {json.dumps([config | {'filters': [[['id', '<', 20]]]}])}\n---\n"
    texts = version("some", shards=1)[1]
    remote.push("a/set", {"README.md": card.encode(), "train.parquet": parquet(texts)})
    assert read("hf:a/set") == texts[:20]


@pytest.mark.slow
def test_a_process_that_stops_at_its_budget_exits_cleanly(remote):
    texts = [random.Random(n).randbytes(500).hex() for n in range(60_000)]
    remote.push("a/set", {"train.parquet": (file := parquet(texts, row_group_size=1000))})
    finish(start("lm", "prepare", "hf:a/set", "--max-tokens=100k", "--tokenizer=bytes", "--out=s"))
    program = "from tests.helpers import prepare; prepare('hf:a/set', max_tokens=100_000)"
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
    assert remote.sent_bytes < len(file) / 2


def refusing_each_request_once(status):
    seen = set()

    def refuse(request):
        key = request.command, request.path, request.headers.get("Range")
        is_new = key not in seen
        seen.add(key)
        return status if is_new else None

    return refuse


@pytest.mark.parametrize(("status", "kind"), [(429, "parquet"), (503, "jsonl")])
def test_a_busy_hub_is_asked_again_for_a_data_set_and_then_named(remote, status, kind):
    files, texts = version("old")
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
    remote.push("a/set", files if kind == "parquet" else {"train.jsonl": lines.encode()})
    for part in ("/api/", "/tree/", f".{kind}"):
        remote.refuse = lambda request, part=part: status if part in request.path else None
        with pytest.raises(lm.UserError, match=f"the hub is busy: HTTP {status}.*again later"):
            read("hf:a/set")
    remote.refuse = refusing_each_request_once(status)
    assert read("hf:a/set") == texts


@pytest.mark.parametrize("status", [429, pytest.param(503, marks=pytest.mark.slow)])
def test_a_busy_hub_is_asked_again_for_a_model_and_then_named(remote, status, trained_run):
    folder = lm.export(trained_run, "exported")
    remote.push("a/model", {path.name: path.read_bytes() for path in folder.iterdir()})
    for part in ("/api/", "config.json", "tokenizer.json", ".safetensors"):
        remote.refuse = lambda request, part=part: status if part in request.path else None
        with pytest.raises(lm.UserError, match=f"the hub is busy: HTTP {status}") as caught:
            lm.load("a/model")
        assert "Check the name" not in str(caught.value)
    remote.refuse = refusing_each_request_once(status)
    assert lm.load("a/model").context == 64


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_server_is_asked_again_for_a_file_and_then_named(remote, status):
    remote.plain, remote.refuse = lambda _: b"text", lambda _: status
    with pytest.raises(lm.UserError, match=f"the server is busy: HTTP {status}"):
        download(f"{remote.url}/a.txt")
    remote.refuse = refusing_each_request_once(status)
    assert Path(download(f"{remote.url}/a.txt")).read_text() == "text"
