import gzip
import io
import json
import lzma
import os
import tarfile
import zipfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from xopen import zstd

from lm.data import builder
from lm.errors import UserError
from lm.ingest.readers import members
from tests.helpers import prepare, prose, texts_of, write


def zipped(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def tarred(files, compression=""):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode=f"w:{compression}") as archive:
        for name, content in files.items():
            info, content = (
                tarfile.TarInfo(name),
                content.encode() if isinstance(content, str) else content,
            )
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return data.getvalue()


def parquet(texts):
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), data := io.BytesIO())
    return data.getvalue()


FILES = {
    "a/b.txt": "café\r\n".encode("utf-16"),
    "a.csv": "id;text\n1;one\n2;two\n",
    "long.txt": prose(30_000),
    "photo.bin": bytes(range(256)),
    "rows.jsonl.gz": gzip.compress(b'{"text": "three"}\n'),
    "t.parquet": parquet(["four"]),
}
PACKED = {
    "c.zip": zipped,
    "c.ZIP.gz": lambda files: gzip.compress(zipped(files)),
    "download": zipped,
    "c.tar": tarred,
    "c.tgz": lambda files: tarred(files, "gz"),
    "c.tar.xz": lambda files: tarred(files, "xz"),
    "c.tar.bz2": lambda files: tarred(files, "bz2"),
    "nested.tar": lambda files: tarred({"inner.zip": zipped(files)}),
    "nested.zip": lambda files: zipped({"inner.tgz": tarred(files, "gz")}),
}


@pytest.mark.parametrize("name", PACKED)
def test_an_archive_gives_the_tokens_of_its_folder(name, monkeypatch):
    monkeypatch.setattr(members, "REWOUND_IN_MEMORY", 1000)
    for member, content in FILES.items():
        write(f"folder/{member}", content)
    folder = prepare("folder")
    write(f"packed/{name}", PACKED[name](FILES))
    for source in (f"packed/{name}", "packed"):
        store = prepare(source)
        assert (store.fingerprint, store.summary.files) == (folder.fingerprint, len(FILES))
        assert store.summary.skipped["binary files"].places[0].endswith("/photo.bin")
    assert texts_of(folder) == ["café\n", "one", "two", FILES["long.txt"], "three", "four"]


@pytest.mark.parametrize("pack", [zipped, tarred])
def test_a_members_name_is_never_a_path(pack):
    names = ["../escaped.txt", f"{Path.cwd()}/absolute.txt", "back\\..\\slash.txt", "\x1b[2Jx.txt"]
    store = prepare(write("in/c", pack({name: f"text {n}" for n, name in enumerate(names)})))
    assert sorted(texts_of(store)) == [f"text {n}" for n in range(4)]
    assert os.listdir() == ["in"] and os.listdir("in") == ["c"]


def test_what_is_left_out_of_an_archive_is_listed(capsys):
    files = {"a.txt": "a", ".git/x": "x", "__MACOSX/._a.txt": "x", "build/b.txt": "b", "c.log": "c"}
    data = io.BytesIO(tarred(files))
    with tarfile.open(fileobj=data, mode="a") as archive:
        link = tarfile.TarInfo("link.txt")
        link.type, link.linkname = tarfile.SYMTYPE, str(write("secret.txt", "secret").absolute())
        archive.addfile(link)
    store = prepare(write("c.tar", data.getvalue()), exclude=["build", "*.log"])
    assert texts_of(store) == ["a"] and "matched nothing" not in capsys.readouterr().err
    assert {reason: entry.places for reason, entry in store.summary.skipped.items()} == {
        "hidden files and folders in archives": ["c.tar/.git", "c.tar/__MACOSX"],
        "by --exclude build in archives": ["c.tar/build"],
        "by --exclude *.log in archives": ["c.tar/c.log"],
        "links and special files in archives": ["c.tar/link.txt"],
    }
    assert texts_of(prepare("c.tar")) == ["a", "b", "c"]


def test_a_source_may_lie_inside_an_archive(capsys):
    write("w.zip", zipped({f"w/wiki.{split}.raw": split for split in ("train", "valid", "test")}))
    store = prepare("w.zip", val=["w.zip/*/wiki.valid.raw"], exclude=["*.test.*"])
    assert (texts_of(store, store.train), texts_of(store, store.validation)) == (
        ["train"],
        ["valid"],
    )
    assert "Warning" not in capsys.readouterr().err
    with pytest.raises(UserError, match=r"Nothing in w\.zip matches typo"):
        prepare("w.zip/typo")


def test_joined_tars_are_read_to_the_end():
    assert texts_of(prepare(write("c.tar", tarred({"a": "a"}) + tarred({"b": "b"})))) == ["a", "b"]


TWO = {"a.txt": prose(100), "b.txt": prose(900, seed=1)}
STORED = tarred(TWO)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.zip", zipped(TWO)[:-30]),
        ("c.zip", b""),
        ("c.zip", bytes(99) + zipped(TWO)[99:]),
        ("c.tar.gz", b"<html>Not found</html>"),
        ("c.zip", zipped(TWO)[:60] + b"\xff" * 9 + zipped(TWO)[69:]),
        ("c.tar", STORED[:1024]),
        ("c.tar", STORED[:1100]),
        ("c.tar", STORED[:2000]),
        ("c.tar", STORED[:1030] + b"!" + STORED[1031:]),
        ("c.tgz", gzip.compress(STORED, mtime=0)[:-5]),
        ("c.txt.xz", lzma.compress(b"some text " * 99)[:-9]),
        ("c.txt.zst", zstd.compress(b"some text " * 99)[:-4]),
        ("c.txt.gz", bytes(9) + gzip.compress(b"some text " * 99, mtime=0)[9:]),
        ("c.txt.gz", gzip.compress(prose(200_000).encode("utf-16"), 1, mtime=0)[:-9]),
        ("c.json.gz", gzip.compress(json.dumps([prose(20_000)]).encode(), mtime=0)[:-9]),
        ("c.parquet", parquet(["text"])[:-9]),
        ("c.xlsx", zipped(TWO)[:-30]),
    ],
    ids=range(17),
)
def test_a_damaged_file_stops_its_folder_unless_it_is_skipped(name, content):
    write("notes/a.txt", "fine")
    write(f"notes/{name}", content)
    with pytest.raises(UserError, match=rf"{name}.* (damaged|not a readable).*--skip-broken"):
        prepare("notes")
    store = prepare("notes", skip_broken=True)
    assert "fine" in texts_of(store) and name in store.summary.skipped["broken files"].places[0]


def test_archives_that_cannot_be_opened_are_listed_in_a_folder():
    locked = bytearray(zipped({"a.txt": "a"}))
    locked[locked.index(b"PK\x01\x02") + 8] |= 1
    write("notes/a.txt", "a")
    write("notes/b.zip", locked)
    write("notes/d.7z", b"7z\xbc\xaf\x27\x1c\0\4")
    write("notes/e.jar", zipped(TWO))
    store = prepare("notes")
    assert texts_of(store) == ["a"]
    assert {reason: e.places for reason, e in store.summary.skipped.items()} == {
        "files that need a password": ["notes/b.zip/a.txt"],
        "7z and RAR archives; to use them, unpack them": ["notes/d.7z"],
        "binary files": ["notes/e.jar"],
    }


@pytest.mark.parametrize(
    "bomb",
    [
        zipped({"a.txt": "a" * (4 << 20)}),
        tarred({"a.txt": "a" * (4 << 20)}, "gz"),
        # Each part is allowed by itself.
        zipped({f"{n}.gz": gzip.compress(b"a" * (1 << 19)) for n in range(9)}),
        zipped({f"{n}.zip": zipped({"a": "a" * (1 << 19)}) for n in range(9)}),
    ],
    ids=range(4),
)
def test_all_that_an_archive_holds_counts_against_its_limit(bomb, monkeypatch):
    monkeypatch.setattr(members, "ALWAYS_ALLOWED", 1 << 20)
    with pytest.raises(UserError, match=r"^bomb expands more than 200 times"):
        prepare(write("bomb", bomb))


def test_a_zip_method_that_cannot_be_bounded_is_refused():
    with zipfile.ZipFile("c.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("a.txt", "text")
    with pytest.raises(UserError, match="another method than Deflate"):
        prepare("c.zip")


def test_nesting_has_a_limit():
    three = zipped({"b.zip": zipped({"c.zip": zipped({"d.txt": "deep"})})})
    assert texts_of(prepare(write("a.zip", three))) == ["deep"]
    with pytest.raises(UserError, match=r"z\.zip/a\.zip/b\.zip/c\.zip .* more than 3 deep"):
        prepare(write("z.zip", zipped({"a.zip": three})))


def test_a_build_resumes_inside_an_archive_and_between_sources(monkeypatch):
    monkeypatch.setattr(builder, "JOB_CHARACTERS", 200)
    monkeypatch.setattr(builder, "SECONDS_BETWEEN_COMMITS", -1)
    write("a.tgz", tarred({".x": "x"} | {f"{n}.txt": prose(60, n) for n in range(9)}, "gz"))
    write("b.jsonl", "".join(json.dumps({"text": f"row {n}"}) + "\n" for n in range(250)))
    expected, commit, calls = prepare("a.tgz", "b.jsonl", out="whole"), builder.Builder._commit, []

    def killed(self):
        calls.append(commit(self))
        if len(calls) % 4 == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr(builder.Builder, "_commit", killed)
    for _ in range(99):
        try:
            resumed = prepare("a.tgz", "b.jsonl", out="parts")
            break
        except KeyboardInterrupt:
            continue
    assert len(calls) > 20 and resumed.summary == expected.summary
    assert (resumed.fingerprint, resumed.counts) == (expected.fingerprint, expected.counts)
