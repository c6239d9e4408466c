"""What the tasks compute, against the one process that `lm prepare` has always been."""

import gzip
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest

from lm import UserError
from lm.data.workers import cells, matching
from lm.network.storage import DiskFolder
from tests.helpers import texts_of, write, write_rows
from tests.network.stand_in import parquet
from tests.scale.corpora import account, page, prepare, write_corpus, write_tables

TWO = {"workers": 2}
pytestmark = pytest.mark.usefixtures("in_process")


def random_sources(generator):
    """They cover each rule of the split: few documents, little held out, one long text, twins."""
    names = []
    for number in range(generator.choice([1, 1, 2, 3])):
        count = generator.choice([3, 40, 199, 201, 700, 2500])
        sentences = generator.choice([1, 5])
        texts = [page(generator.randrange(4 * count), sentences) for _ in range(count)]
        texts += [f"Seen elsewhere. {text}" for text in generator.sample(texts, count // 3)]
        if generator.random() < 0.4:
            texts.append(page(f"long {number}", 3000))
        generator.shuffle(texts)
        names.append(write_tables(f"source{number}", texts, generator.choice([1, 3, 12])))
    return names


@pytest.mark.parametrize("seed", range(24))
def test_a_random_corpus_gives_the_same_store(seed, monkeypatch):
    for module in (cells, matching):  # so that keys are sorted and matched in several parts
        monkeypatch.setattr(module, "ROWS_IN_MEMORY", 200)
    generator = random.Random(seed)
    sources, options = random_sources(generator), {}
    if seed % 3 == 1:
        options["val"] = [write_tables("held", [page(n, 5) for n in range(-20, 3)], 3)]
    if seed % 2:
        size = sum(path.stat().st_size for path in Path().glob("source*/*"))
        options["max_tokens"] = int(size * generator.uniform(0.1, 1.1))
    alone = prepare(*sources, out="alone", **options)
    divided = prepare(*sources, out="divided", work={"workers": 1 + seed % 4}, **options)
    assert (divided.fingerprint, divided.counts) == (alone.fingerprint, alone.counts)
    for name in ("documents", "duplicates", "reached_max_tokens", "moved_to_training"):
        assert getattr(divided.summary, name) == getattr(alone.summary, name)
    if "max_tokens" not in options:
        assert account(divided) == account(alone)


def test_a_folder_as_people_keep_it_gives_the_same_store_and_summary():
    for n in range(12):
        write(f"notes/{n}.md", page(n) + "\r\n<|endoftext|>\r\n" + page(-n) + " <|endoftext|>")
    write("notes/empty.txt", " \n")
    write("notes/key.txt", page("key") + "\nAWS_SECRET_ACCESS_KEY=" + "aB3/" * 10)
    write(
        "notes/old.txt",
        ("The café was “quiet”, and its crème brûlée was good. " * 20).encode("cp1252"),
    )
    write("notes/packed.txt.gz", gzip.compress(page("packed").encode()))
    write("notes/broken.jsonl", '{"text": "A whole row."}\n{"text": "cut\n{"text": "Another."}\n')
    write("notes/.hidden", "x")
    write_rows("notes/validation.jsonl", [{"text": page(f"v{n}")} for n in range(5)])
    with zipfile.ZipFile("notes/more.zip", "w") as archive:
        for name in ("train.txt", "test.txt", "valid.txt"):
            archive.writestr(name, page(name))
    options = {"skip_broken": True, "tokenizer": "bpe:300"}
    alone = prepare("notes", "builtin:python", out="alone", exclude=["*.py"], **options)
    divided = prepare("notes", "builtin:python", out="many", exclude=["*.py"], work=TWO, **options)
    assert account(divided) == account(alone)
    assert alone.summary.secrets and alone.summary.markers and alone.summary.guessed
    assert {"empty documents", "broken rows", "test sets"} <= alone.summary.skipped.keys()
    assert {path.name for path in Path("many").glob("[!.]*") if path.suffix != ".tokens"} == {
        "lm-store.json",
        "lm-tokenizer.json",
    }


def test_a_budget_reads_only_the_first_shards_of_a_data_set(remote, in_process):
    shards = {
        f"train-{n:05}-of-00012.parquet": parquet([page(100 * n + row) for row in range(20)])
        for n in range(12)
    }
    remote.push("someone/web", shards)
    divided = prepare("hf:someone/web", out="divided", max_tokens=50_000, work=TWO)
    assert sorted(task for doing, task in in_process if doing == "reading") == [0, 1, 2, 3]
    alone = prepare("hf:someone/web", out="alone", max_tokens=50_000)
    assert divided.fingerprint == alone.fingerprint


def test_finished_tasks_are_kept_and_an_error_has_its_file_and_line(in_process, monkeypatch):
    from lm.data.workers.writing import WritingStage

    write_corpus()
    run = WritingStage.run

    def full_disk(self, task, progress):
        if task == 2:
            raise OSError(28, "No space left on device")
        return run(self, task, progress)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left"):
        patch.setattr(WritingStage, "run", full_disk)
        patch.setattr("lm.data.workers.rounds.SECONDS_TO_RECOVER", 0)
        prepare("corpus", out="store", work=TWO)
    assert in_process.count(("writing shards", 2)) == 5
    in_process.clear()
    resumed = prepare("corpus", out="store", work={"workers": 5})
    assert in_process == [("writing shards", 2)]
    assert account(resumed) == account(prepare("corpus"))

    write("corpus/004.jsonl", '{"text": "Fine."}\n{"text": "Also fine."}\n{"text": oops}\n')
    with pytest.raises(UserError, match=r"corpus/004.jsonl, line 3.*--skip-broken"):
        prepare("corpus", out="other", work=TWO)


def test_a_task_that_runs_twice_writes_the_same_files(monkeypatch):
    from lm.data.workers.task import TaskStep

    call = TaskStep.__call__
    monkeypatch.setattr(TaskStep, "__call__", lambda *a: [call(*a), call(*a)])
    write_corpus()
    assert account(prepare("corpus", out="twice", work=TWO)) == account(prepare("corpus"))


@pytest.mark.parametrize("pattern", ["lm-unfinished/*/read/00001.tokens", "*-a-task-00001.tokens"])
def test_a_file_that_was_damaged_between_two_stages_is_made_again(pattern, monkeypatch):
    from lm.data.workers.rounds import Rounds

    finish = Rounds.finish

    def damaging(self, *arguments):
        results = finish(self, *arguments)
        for path in Path("store").glob(pattern):
            path.write_bytes(b"A\0" * (path.stat().st_size // 2))
        return results

    write_corpus()
    with monkeypatch.context() as patch, pytest.raises(UserError, match="Repeat the command"):
        patch.setattr(Rounds, "finish", damaging)
        prepare("corpus", out="store", work=TWO)
    assert account(prepare("corpus", out="store", work=TWO)) == account(prepare("corpus"))


def test_a_file_that_a_worker_cannot_see_is_not_skipped_as_broken(monkeypatch):
    from lm.data.workers.rounds import Rounds

    write_corpus()
    enter = Rounds.__enter__
    monkeypatch.setattr(
        Rounds, "__enter__", lambda r: Path("corpus/002.jsonl").unlink() or enter(r)
    )
    with pytest.raises(UserError, match="does not find corpus, files 3 to 3"):
        prepare("corpus", out="store", work=TWO, skip_broken=True)


def test_workers_finish_what_one_process_began_and_leave_none_of_its_shards(monkeypatch):
    from lm.data import prepare as preparing

    write_corpus()
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(preparing, "separate", None)
        prepare("corpus", out="store")
    store = prepare("corpus", out="store", work=TWO)
    assert set(Path("store").absolute().glob("*.tokens")) == store.files()
    assert sorted(texts_of(store)) == sorted(texts_of(prepare("corpus")))


def test_cells_hold_their_rows_however_few_fit_in_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(cells, "ROWS_IN_MEMORY", 7)
    monkeypatch.setattr(cells, "FILES_AT_ONCE", 2)
    tables = [np.random.default_rng(n).integers(2, 9, (30 * n, 2), np.uint64) for n in range(4)]
    for n, rows in enumerate(tables):
        with cells.CellWriter(12, 2, lambda rows: rows[:, 0]) as writer:
            for some in np.array_split(rows, 3):
                writer.add(some)
            writer.save(tmp_path / str(n))
    for wanted in (range(12), range(3, 5), range(8, 9), range(9, 12)):
        found = cells.read_cells(DiskFolder(tmp_path), list("0123"), 12, 2, wanted)
        expected = [row for rows in tables for row in rows.tolist() if row[0] in wanted]
        assert sorted(row for rows in found for row in rows.tolist()) == sorted(expected)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("--workers 0", "at least 1"),
        ("--executor ray", "needs --workers"),
        ("--filter-limit 0.9", "goes with --filter"),
        ("--filter fineweb --filter-limit 90", "is a share"),
        ("--dedupe --prompt {text} --answer {text}", "--dedupe is for documents"),
        ("--workers 2 --tokenizer char --max-tokens 99", "knows no characters"),
        ("made --dedupe", "tokens already"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(options, complaint, run_here):
    prepare(write_corpus(documents=20), out="made")
    status, _, err = run_here("prepare", "corpus", *options.split(), "--out", "store")
    assert status == 2 and complaint in err
    assert not Path("store").exists()


@pytest.mark.parametrize(
    "options", ["--workers 2 --out x", "--dedupe --out x", "--out s3://b/x", "gs://b/x --out x"]
)
def test_without_the_extra_the_message_names_it(options, run_here, monkeypatch):
    monkeypatch.setattr("lm.extras.find_spec", lambda name: None)
    status, _, err = run_here("prepare", write_corpus(documents=20), *options.split())
    assert status == 2 and "make install EXTRAS=scale" in err
