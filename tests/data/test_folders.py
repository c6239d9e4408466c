"""What a folder gives for training: its splits, and nothing that is not the user's text."""

import gzip
import io
import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import openpyxl
import pytest

from lm.config.data import DataConfig
from lm.data.formats.text import Text
from lm.data.names import resolve
from lm.errors import UserError
from lm.ingest.sources.base import documents
from lm.ingest.sources.split_names import SplitNames
from lm.ingest.summary import Tally
from lm.reports.rendering import TEMPLATES, page
from tests.helpers import prepare, prose, texts_of, write

LAYOUTS = ["folder", "glob", "zip", "tar"]


def lay_out(files, layout="folder"):
    """The source that holds these files, and the start of their places."""
    for name, content in files.items():
        write(f"notes/{name}", content)
    if layout == "zip":
        shutil.make_archive("notes", "zip", "notes")
    elif layout == "tar":  # backwards, so that what marks a folder comes after its files
        with tarfile.open("notes.tar", "w") as archive:
            for name in sorted(files, reverse=True):
                archive.add(f"notes/{name}", name)
    top = f"notes.{layout}" if layout in ("zip", "tar") else "notes"
    return "notes/**" if layout == "glob" else top, f"{top}/"


def texts(source, tally):
    found = documents([source] if source else [], Text(DataConfig()), tally)
    return sorted("".join(document.pieces()) for document in found)


def read(name, top=""):
    """The texts, and the places of what was left out but for hidden files."""
    [source], tally = resolve(name, (), Tally(False)), Tally(False)
    list(source.walk(tally))
    found, skipped = texts(source, tally), tally.summary.skipped
    return found, {
        reason: sorted(place.removeprefix(top) for place in entry.places)
        for reason, entry in skipped.items()
        if "hidden" not in reason
    }


@pytest.mark.parametrize(
    ("training", "validation", "test"),
    [
        ("train.jsonl", "validation.jsonl", "test.jsonl"),
        ("data.jsonl", "", "test.jsonl"),
        ("input.txt", "val.txt", "TEST.txt.gz"),
        ("w/wiki.train.raw", "w/wiki.valid.raw", "w/wiki.test.raw"),
        ("d/a.parquet", "d/validation-00000-of-00001.parquet", "d/test_x-0-of-1-0123abcd.parquet"),
        ("train/0.jsonl", "dev/0.jsonl", "test/0.jsonl test/1.jsonl"),
        ("a.jsonl", "", "test/0.jsonl"),
        ("r/train/pos/1.txt", "", "r/test/pos/1.txt r/test/neg/train.txt"),
        ("train.tsv", "dev.tsv dev_matched.tsv", "test.tsv"),
        ("train.en train.fr", "val.en val.fr", "test2016.en test2016.fr"),
        ("Tales-train.txt", "Tales-valid.txt", ""),
        ("train-v2.0.json", "dev-v2.0.json", ""),
        ("train.zip", "val.zip", "test.zip"),
        ("a.txt blood-test.txt blood-test.csv night-train.txt contest.txt latest.csv", "", ""),
        ("train-times.txt test-results.txt dev.txt dev.csv test.md", "", ""),
        ("train.py test.py test_model.py dev/notes.md test/plan.txt config/test.json", "", ""),
        ("train/a.py train/b.md test/a.py test/rows.csv tests/data/valid.csv", "", ""),
        ("docs/forms.txt docs/validation.txt train.yaml test.yaml", "", ""),
    ],
)
def test_names_of_splits(training, validation, test):
    expected = dict.fromkeys(training.split())
    expected |= dict.fromkeys(validation.split(), "validation")
    expected |= dict.fromkeys(test.split(), "test")
    found = SplitNames.among(sorted(expected))
    assert {name: found.of(name) for name in expected} == expected and found.has_others


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_source_is_divided_by_its_splits(layout):
    files = {f"w/wiki.{split}.raw": split for split in ("train", "valid", "test")}
    name, top = lay_out(files | {"w/id_rsa": "left out once"}, layout)
    [source], tally = resolve(name, (), Tally(False)), Tally(False)
    sides = source.by_split(tally)
    tally.count_files(sum(len(list(side.walk(tally))) for side in sides))
    assert [texts(side, tally) for side in sides] == [["train"], ["valid"]]
    assert [entry.places for entry in tally.summary.skipped.values()] == [
        [f"{top}w/wiki.test.raw"],
        [f"{top}w/id_rsa"],
    ]
    assert tally.summary.files == 2
    assert len({ascii(each.identity()) for each in (source, *sides)}) == 3
    assert texts(source, tally) == ["test", "train", "valid"]


def test_splits_are_found_in_an_archive_within_an_archive():
    lay_out({"train.txt": "train", "valid.txt": "valid", "test.txt": "test"}, "zip")
    write("outer/a.txt", "a")
    shutil.move("notes.zip", "outer")
    [source] = resolve(shutil.make_archive("all", "gztar", "outer"), (), tally := Tally(False))
    assert [texts(side, tally) for side in source.by_split(tally)] == [["a", "train"], ["valid"]]


@pytest.mark.parametrize(
    ("names", "source", "expected"),
    [
        ("test.txt README.md", "notes", "README.md test.txt"),
        ("valid.txt", "notes", "valid.txt"),
        ("valid.txt test.txt", "notes", "valid.txt"),
        ("train.txt test.txt", "notes/test.txt", "test.txt"),
        ("train.txt test.txt", "notes/te*", "test.txt"),
        ("train/a.txt test/a.txt", "notes/test", "test/a.txt"),
    ],
)
def test_something_is_always_left_to_train_on(names, source, expected):
    lay_out({name: name for name in names.split()})
    [found] = resolve(source, (), tally := Tally(False))
    assert [texts(side, tally) for side in found.by_split(tally)] == [expected.split(), []]


def test_a_file_that_is_renamed_into_the_corpus_changes_the_store():
    lay_out({"a.txt": "a", "~$b.txt": "b"})
    assert texts_of(prepare("notes")) == ["a"]
    os.rename("notes/~$b.txt", "notes/b.txt")
    assert texts_of(prepare("notes")) == ["a", "b"]


def test_the_identity_follows_what_is_read():
    def identity():
        [source] = resolve("notes", (), tally := Tally(False))
        return ascii([side and side.identity() for side in source.by_split(tally)])

    lay_out({"a.txt": "a", "b.txt": "b", "c.txt": "c"})
    found = [identity()]
    for old, new in (("c", "valid"), ("valid", "test")):
        os.rename(f"notes/{old}.txt", f"notes/{new}.txt")
        found.append(identity())
    write("notes/.gitignore", "b.txt")
    assert len({*found, identity()}) == 4


@pytest.mark.parametrize("layout", LAYOUTS)
def test_packages_caches_and_our_own_output_are_left_out(layout):
    from matplotlib.figure import Figure

    Figure().savefig(plot := io.BytesIO(), format="svg")
    files = {
        "a.txt": "mine",
        "modules/config.json.txt": "mine too",
        "web/node_modules/left-pad/index.js": "x",
        "py311/pyvenv.cfg": "home = /usr",
        "py311/lib/six.py": "x",
        "target/CACHEDIR.TAG": "Signature",
        "shared/config.json": "{}",
        "shared/model.safetensors": "x",
        "saved.txt": page("base.html"),
        "curves.svg": plot.getvalue(),
    }
    assert read(*lay_out(files, layout)) == (
        ["mine", "mine too"],
        {
            "installed packages and virtual environments": ["py311", "web/node_modules"],
            "caches": ["target"],
            "exported models": ["shared"],
            "lm's own reports and pages": ["saved.txt"],
            "plots": ["curves.svg"],
        },
    )


def test_every_page_starts_as_the_one_that_is_known():
    pages = [path.read_text("utf-8") for path in TEMPLATES.glob("*.html")]
    assert sum("<head>" in text for text in pages) == 1 < len(pages)


def test_what_is_named_outright_is_read():
    files = {"node_modules/a.txt": "a", ".gitignore": "*.log", "b.log": "b", "c.env": "c", "d": "d"}
    lay_out(files, "zip")
    for top in ("notes", "notes.zip"):
        found = [read(f"{top}/{name}")[0] for name in ("node_modules", "b.log", "c.env")]
        assert found == [["a"], ["b"], ["c"]]


IGNORED = {
    ".gitignore": "*.log\n!keep.log\n/top.txt\nbuild/\ndocs/**/draft*\n!\n\\#odd\n",
    "sub/.gitignore": "!again.log\nlocal.txt\n/here/*\n!/here/but.txt\n",
}
NAMES = (
    "a.log keep.log top.txt local.txt #odd build/keep.log docs/a/b/draft1.md docs/build sub/b.log "
    "sub/again.log sub/top.txt sub/local.txt sub/build/a.txt sub/here/a.txt sub/here/but.txt"
)
KEPT = "docs/build keep.log local.txt sub/again.log sub/here/but.txt sub/top.txt"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gitignore_files_are_followed(layout):
    found, skipped = read(*lay_out(IGNORED | {name: name for name in NAMES.split()}, layout))
    assert found == KEPT.split()
    assert {"a.log", "build", "sub/here/a.txt"} < set(skipped["what .gitignore names"])
    if layout == "folder" and shutil.which("git"):
        subprocess.run(["git", "init", "-q", "notes"], check=True)
        command = ["git", "ls-files", "--others", "--exclude-per-directory=.gitignore"]
        listed = subprocess.check_output(command, cwd="notes", text=True).split()
        assert sorted(set(listed) - set(IGNORED)) == found


@pytest.mark.parametrize(
    ("place", "rules", "expected"),
    [
        (".", "*.log", "README.md a.txt"),
        (".", "/notes/b.log", "README.md a.txt"),
        (".", "notes/", "README.md a.txt b.log"),
        (".", "notes/*\n!notes/a.txt", "README.md a.txt b.log"),
        (".", "*.txt\n*.log", "README.md a.txt b.log"),
        ("notes", "*\n!.gitignore\n!README.md", "README.md a.txt b.log"),
        ("notes", "*\n!*.txt", "a.txt"),
        ("notes", "*.txt\n*.log", "README.md"),
    ],
)
def test_rules_that_only_keep_the_data_out_of_git_do_not_count(place, rules, expected):
    lay_out({name: name for name in ("README.md", "a.txt", "b.log")})
    Path(".git").mkdir()
    write(f"{place}/.gitignore", rules)
    assert read("notes")[0] == expected.split()


LONG = gzip.compress(prose(40_000).encode("utf-16"), mtime=0)


@pytest.mark.parametrize(
    ("name", "content"),
    [("b.zip", b"PK\x03\x04 and no more"), ("b.txt.gz", LONG[:40]), ("b.txt.gz", LONG[:-40])],
    ids=["zip", "start", "end"],
)
@pytest.mark.parametrize("layout", ["folder", "tar"])
def test_a_damaged_file_stops_the_command_unless_it_is_skipped(name, content, layout):
    source, top = lay_out({"a.txt": "a", name: content}, layout)
    with pytest.raises(UserError, match=rf"{name} is damaged[^\n]*\)\. To pass over such files"):
        prepare(source)
    store = prepare(source, skip_broken=True)
    [place] = store.summary.skipped["broken files"].places
    assert texts_of(store) == ["a"] and place.startswith(top + name)


def test_lock_files_password_lists_and_tables_of_numbers_are_left_out():
    password = "x7" + "Qp9z" * 3
    write("notes/a.txt", f"The wifi password is {password}. <password>{password}</password>")
    write("notes/passwords.txt", f"bank {password}")
    write("notes/yarn.lock", "left-pad@1: resolved")
    write("notes/readings.csv", "depth,flow\n1,2.5\n2,3.5\n")
    workbook = openpyxl.Workbook()
    for row in (["item", "owner", "cost"], ["paper", "office", 3], ["chairs", "library", 90]):
        workbook.active.append(row)
    workbook.save("notes/budget.xlsx")
    store = prepare("notes")
    assert texts_of(store) == ["The wifi password is [REDACTED]. <password>[REDACTED]</password>"]
    assert sum(entry.count for entry in store.summary.skipped.values()) == 4
