"""Sources, stores and models in a real S3 server."""

import gzip
import json
import os
import shutil
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest

import lm
from bench.object_store import KEY_ID, SECRET
from lm import UserError
from lm.network.buckets import Bucket
from lm.runs.folder import RunFolder
from tests.helpers import QUICK, finish, ids_of, saved, start, train_quickly, write, write_rows
from tests.network.stand_in import parquet
from tests.scale.corpora import page, prepare, upload, write_corpus


def new_machine():
    shutil.rmtree(os.environ["LM_CACHE"])


def test_a_folder_in_a_bucket_is_read_as_the_same_folder_on_a_disk(bucket, in_process):
    for name in ("a b/é.txt", "a b.txt", "a/x[1].txt", "a.txt", "draft/old.txt", "build/out.txt"):
        write(f"notes/{name}", page(name))
    for name in (".env", "node_modules/x/readme.md", "env/pyvenv.cfg", "env/lib.py", "id_rsa"):
        write(f"notes/{name}", page(name))
    write("notes/.gitignore", "build/\n")
    write("notes/packed.txt.gz", gzip.compress(page("packed").encode()))
    write("notes/rows.parquet", parquet([page(n) for n in range(30)]))
    write_rows("notes/test.jsonl", [{"text": page("test")}])
    write_rows("notes/validation.jsonl", [{"text": page(f"v{n}")} for n in range(5)])
    with zipfile.ZipFile("notes/more.zip", "w") as archive:
        for name in ("train.txt", "test.txt", "valid.txt"):
            archive.writestr(name, page(name))
    upload("notes", f"{bucket}/notes")
    upload("notes", f"{bucket}/notes-too")

    def found(root, inside, **options):
        store = prepare(f"{root}{inside}", **options)
        summary = store.summary.model_dump_json().replace(f"{bucket}/", "")
        return store.fingerprint, json.loads(summary)

    for inside in ("/", "/a*", "/**/*.txt", "/?.txt", "/a/x[1].txt", "/more.zip", "/test.jsonl"):
        assert found(f"{bucket}/notes", inside) == found("notes", inside), inside
    expected = found("notes", "", exclude=["draft"])
    assert found(f"{bucket}/notes", "", exclude=["draft"], work={"workers": 2}) == expected
    assert in_process

    Bucket.at(f"{bucket}/notes").write("a.txt", page("a.txt").swapcase().encode())
    assert found(f"{bucket}/notes", "/") != found("notes", "/")
    Bucket.at(f"{bucket}/notes").write("bad.jsonl", b'{"text": "Fine."}\n{"text": oops}\n')
    with pytest.raises(UserError, match=f"{bucket}/notes/bad.jsonl, line 2"):
        prepare(f"{bucket}/notes")


def test_token_files_in_a_bucket_keep_their_split(bucket):
    ids = np.random.default_rng(0).integers(97, 123, 5000, np.uint16)
    write("tokens/train.bin", ids[:4000].tobytes())
    write("tokens/val.bin", ids[4000:].tobytes())
    upload("tokens", bucket)
    store = prepare(bucket)
    assert ids_of(store.train) + ids_of(store.validation) == ids.tolist()


def test_workers_write_to_a_bucket_and_another_machine_trains_on_a_checked_copy(bucket, gate):
    expected = prepare(write_corpus(), out="alone")
    requests = []
    gate.on_request = requests.append
    arguments = "prepare", "corpus", "--tokenizer", "bytes", "--workers", 2, "--out", bucket
    assert f"--data {bucket}" in finish(start("lm", *arguments))[0]
    assert [line for line in requests if line.startswith("PUT")][-1].endswith("/lm-store.json")
    names = Bucket.at(bucket).listing()
    assert {n for n in names if not n.endswith(".tokens")} == {"lm-store.json", "lm-tokenizer.json"}

    new_machine()
    requests.clear()
    assert prepare("corpus", out=bucket).fingerprint == expected.fingerprint
    assert not [line for line in requests if ".tokens" in line]
    lm.train(data=bucket, out="run", overrides=QUICK, devices=1, stop_at=3)
    assert RunFolder(Path("run")).record().corpus["fingerprint"] == expected.fingerprint
    gate.is_open = False  # The copy serves.
    assert lm.train(data=bucket, out="run", overrides=QUICK, devices=1).step == 6


def test_a_plan_knows_a_stores_size_and_vocabulary_and_copies_no_shard(bucket):
    prepare(write_corpus(), out=bucket, tokenizer="bpe:300")
    new_machine()
    before = lm.plan(overrides={"data.sources": bucket})
    assert not list(Path(os.environ["LM_CACHE"]).rglob("*.tokens"))
    prepare(bucket, tokenizer="bpe:300")
    assert before.figures == lm.plan(overrides={"data.sources": bucket}).figures
    with pytest.raises(UserError, match="No file or folder matches"):
        lm.plan(overrides={"data.sources": f"{bucket}/mistyped"})


def test_a_damaged_shard_is_named_and_overwrite_mends_it(bucket):
    expected = prepare(write_corpus(), out=bucket).fingerprint
    place = Bucket.at(bucket)
    shard = min(name for name in place.listing() if name.endswith(".tokens"))
    place.write(shard, place.read(shard)[:-2] + b"!\0")
    new_machine()
    with pytest.raises(UserError, match=f"{bucket}/{shard} .* checksum.*--overwrite"):
        prepare(bucket)
    prepare("corpus", out=bucket, overwrite=True)
    new_machine()
    assert prepare(bucket).fingerprint == expected


def test_a_store_made_of_others_is_uploaded_whole(bucket):
    stores = [
        prepare(write_corpus(name, 40 + n), out=f"{name}-store") for n, name in enumerate("ab")
    ]
    made = prepare("a-store", "b-store", out=bucket)
    expected = ids_of(made.train)
    for store in stores:
        shutil.rmtree(store.folder)
    new_machine()
    assert ids_of(prepare(bucket).train) == expected
    assert next(lm.inspect(bucket))["text"].startswith("The ")


def test_two_commands_that_race_to_a_bucket_leave_one_whole_store(bucket, in_process, monkeypatch):
    expected, send, lock = prepare(write_corpus(), out="alone"), Bucket.upload, threading.Lock()

    def overtaken(self, path, name):
        send(self, path, name)
        if lock.acquire(blocking=False):
            with monkeypatch.context() as patch:
                patch.setenv("LM_CACHE", str(Path("other-cache").absolute()))
                prepare("corpus", out=bucket, work={"workers": 2})

    monkeypatch.setattr(Bucket, "upload", overtaken)
    prepare("corpus", out=bucket)
    new_machine()
    assert in_process and prepare(bucket).fingerprint == expected.fingerprint


def test_nothing_in_a_bucket_is_written_over_unasked(bucket):
    first = prepare(write_corpus(), out=f"{bucket}/store")
    write_corpus("other", 50)
    with pytest.raises(UserError, match="holds a store that was made from other text"):
        prepare("other", out=f"{bucket}/store")
    with pytest.raises(UserError, match="exists and is no token store"):
        prepare("other", out=bucket)
    second = prepare("other", out=f"{bucket}/store", overwrite=True)
    new_machine()
    assert prepare(f"{bucket}/store").fingerprint == second.fingerprint != first.fingerprint
    assert not [name for name in Bucket.at(bucket).listing() if first.key[:8] in name]


def test_a_run_and_an_export_in_a_bucket_are_models(bucket, trained_run, gate):
    lm.export(trained_run, "exported")
    upload(trained_run, f"{bucket}/mine")
    upload("exported", f"{bucket}/exported")
    requests = []
    gate.on_request = requests.append

    def score(model):
        return lm.load(model).score([("the cat", " sat on the mat")])[0].logprob

    np.testing.assert_array_equal(score(f"{bucket}/mine"), score(trained_run))
    assert not [line for line in requests if "optimizer" in line or "checkpoints/20/" in line]
    earlier = score(trained_run / "checkpoints/20")
    np.testing.assert_array_equal(score(f"{bucket}/mine/checkpoints/20"), earlier)
    np.testing.assert_array_equal(score(f"{bucket}/exported/"), score("exported"))
    for name, model in (("far", f"{bucket}/mine"), ("near", trained_run)):
        lm.export(model, name, average=2)
    np.testing.assert_array_equal(score("far"), score("near"))
    assert prepare(write_corpus(), tokenizer=f"{bucket}/mine").tokenizer.vocab_size == 257
    with pytest.raises(UserError, match="is a run, and a SOURCE"):
        lm.inspect(f"{bucket}/mine")
    with pytest.raises(UserError, match=r"has no checkpoint 7\. It has: 20, 40"):
        lm.load(f"{bucket}/mine/checkpoints/7")


def test_a_branch_and_a_lora_run_start_from_a_bucket_and_resume_on_a_new_machine(bucket):
    write("corpus.txt", page(0, 100))
    train_quickly("parent")
    lm.export("parent", "exported")
    for name in ("parent", "exported"):
        upload(name, f"{bucket}/{name}")
    lora = {"lora.rank": 2, "train.steps": 4, "train.batch_size": 2}
    for name, options in {
        "branch": lambda root: {
            "branch": f"{root}parent/checkpoints/6",
            "overrides": {"train.steps": 10},
        },
        "lora": lambda root: {"init": f"{root}exported", "data": "corpus.txt", "overrides": lora},
    }.items():
        lm.train(out=f"{name}-near", devices=1, **options(""))
        far = options(f"{bucket}/") | {"out": name, "devices": 1, "mirror": f"{bucket}/{name}"}
        lm.train(stop_at=8 if name == "branch" else 2, **far)
        new_machine()
        shutil.rmtree(name)
        lm.train(**far)
        np.testing.assert_equal(saved(name), saved(f"{name}-near"))


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("prepare {bucket}/nothing --out store", "No file or folder matches"),
        ("prepare corpus --out s3://no-such-bucket/store", "There is no bucket no-such-bucket"),
        (f"prepare s3://{KEY_ID}:{SECRET}@corpora/x --out store", "takes no login"),
        (f"train --data corpus --mirror s3://{KEY_ID}:{SECRET}@corpora/x", "takes no login"),
        ("prepare corpus --out https://example.invalid/store", "s3:// or gs://"),
        ("sample {bucket}/nothing hello", "does not exist"),
        ("zeroshot gpt2 --demo --out {bucket}/results", "must be on a disk"),
        ("report {bucket}/run", "only from a disk"),
        ("export gpt2 {bucket}/model", "must be on a disk"),
    ],
)
def test_a_mistaken_address_is_explained(command, complaint, bucket, run_here):
    write_corpus(documents=20)
    status, _, err = run_here(*command.format(bucket=bucket).split())
    assert status == 2 and complaint in err
    assert KEY_ID not in err and SECRET[:5] not in err and not Path("s3:").exists()


def test_wrong_credentials_are_refused_at_once_and_not_shown(bucket):
    arguments = "prepare", write_corpus(documents=20), "--out", bucket
    err = finish(start("lm", *arguments, AWS_SECRET_ACCESS_KEY="a-wrong-secret"), 2)[1]
    assert f"Access to {bucket} was refused" in err and "AWS_ACCESS_KEY_ID" in err
    assert KEY_ID not in err and "a-wrong-secret" not in err
