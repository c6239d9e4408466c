import json
import os
import pickle
import random
import re
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from lm.config.data import DataConfig
from lm.data.formats.text import Text
from lm.data.names import short_name
from lm.data.token_files import check_character_ids
from lm.errors import UserError
from lm.ingest.sources import base, cutting
from lm.ingest.summary import Tally
from lm.tokenizer.bpe import byte_tokenizer, character_tokenizer, with_end_of_text
from tests.helpers import ids_of, prepare, prose, texts_of, write, write_rows


def test_a_folder_is_read_in_order_and_all_that_is_left_out_is_listed(capsys):
    for name in ("b.md", "a/z.py", "x[1].txt", ".git/config", ".env", "build/out.txt"):
        write(f"notes/{name}", name)
    write("notes/package.json", '{\n  "name": "thing"\n}')
    write("notes/copy.md", "b.md")
    write("notes/empty.txt", "")
    write("notes/photo.bin", bytes(range(256)))
    os.symlink("..", "notes/a/loop")
    os.symlink("nowhere", "notes/broken")
    prepare("notes/b.md", out="notes/store")
    store = prepare("notes", exclude=["build"])

    assert texts_of(store) == ["a/z.py", "b.md", "x[1].txt"]
    summary = store.summary
    assert (summary.files, summary.documents, summary.duplicates) == (7, 3, 1)
    assert {reason: entry.places for reason, entry in summary.skipped.items()} == {
        "hidden files and folders": ["notes/.env", "notes/.git"],
        "link loops": ["notes/a/loop"],
        "broken links and special files": ["notes/broken"],
        "by --exclude build": ["notes/build"],
        "runs, stores and results": ["notes/store"],
        "empty documents": ["notes/empty.txt"],
        "binary files": ["notes/photo.bin"],
        "JSON files with no table of text; to use them, add --no-extract": ["notes/package.json"],
    }
    assert "Skipped binary files (1): notes/photo.bin" in capsys.readouterr().err


@pytest.mark.parametrize("source", ["notes", "notes/**/*.md", "*/*", "."])
@pytest.mark.parametrize(
    "pattern",
    ["private", "private/", "notes/private", "./notes/private/*", "**/private/**", "b.*", None],
)
def test_exclude_however_it_is_spelled(source, pattern):
    write("notes/a.md", "public")
    write("notes/private/b.md", "secret")
    assert texts_of(prepare(source, exclude=[pattern or os.path.abspath("notes/private")])) == [
        "public"
    ]


def test_preparing_refuses_an_exclude_that_matches_nothing():
    with pytest.raises(UserError, match="--exclude typo matches no file"):
        prepare(write("a.md", "text"), exclude=["typo"])


def test_a_glob_does_not_read_a_store_as_text():
    prepare(write("project/a.txt", "text"), out="project/stores/one")
    assert texts_of(prepare("project/stores/*")) == texts_of(prepare("project/**")) == ["text"]


def test_token_files_are_divided_by_their_folders_too():
    for n, split in enumerate(("train", "val", "test")):
        Path(f"tokens/{split}").mkdir(parents=True)
        np.save(f"tokens/{split}/0.npy", [n] * 3)
    store = prepare("tokens/*/*.npy")
    assert (ids_of(store.train), ids_of(store.validation)) == ([0] * 3, [1] * 3)
    assert store.summary.skipped["test tokens"].count == 1


def test_globs_literal_names_and_several_sources():
    for name in ("a.txt", "d/b.txt", "d/c.md", "x[1].txt", "x1.txt"):
        write(name, name)
    each = prepare("x[1].txt", "d/*.md")
    texts = [texts_of(each, source.train, source.validation) for source in each.by_source()]
    assert texts == [["x[1].txt"], ["d/c.md"]]
    assert texts_of(prepare("**/[ab].txt")) == ["a.txt", "d/b.txt"]
    assert prepare("d/**").summary.duplicates == 0


@pytest.mark.parametrize(
    ("source", "message"),
    [("nothing/*.txt", "No file"), ("az://bucket/a", "local path"), ("hf:", "hf:owner/name")],
)
def test_sources_that_are_not_there(source, message):
    with pytest.raises(UserError, match=message):
        prepare(source)


def test_a_marker_stays_text_unless_it_is_split_on(capsys):
    path = write("a.txt", "a <|endoftext|> b")
    assert texts_of(prepare(path)) == ["a <|endoftext|> b"]
    assert "(1). To split documents at them, add --split-on" in capsys.readouterr().err
    assert texts_of(prepare(path, split_on="<|endoftext|>")) == ["a ", " b"]


def test_lines_that_hold_only_a_marker_divide_documents():
    path = write(
        "a.txt", "One.\n<|endoftext|>\nTwo <|endoftext|>\n <|endoftext|> \n3\n<|endoftext|>\n"
    )
    store = prepare(path)
    assert texts_of(store) == ["One.", "Two <|endoftext|>", "3"]
    assert store.summary.markers == 1 and not store.summary.skipped


class InPieces(base.TextSource):
    def __init__(self, pieces):
        self.pieces = pieces

    def parts(self, config, tally):
        yield lambda: iter([base.Document("a", self.pieces)])

    def identity(self):
        return None


@pytest.mark.parametrize("held", [5, 1000])
def test_marker_lines_are_found_wherever_the_pieces_end(held, monkeypatch):
    monkeypatch.setattr(cutting, "HELD_IN_MEMORY", held)
    generator, marker = random.Random(held), "<|endoftext|>"
    for _ in range(200):
        words = [marker, f"\n{marker}\n", "\n", " ", "é", "word " * 30]
        text, size = "".join(generator.choices(words, k=25)), generator.randint(1, 300)
        groups = [[]]
        for line in text.split("\n"):
            groups.append([]) if line.strip() == marker else groups[-1].append(line)
        source = InPieces(lambda text=text, size=size: re.findall(f"(?s).{{1,{size}}}", text))
        found = []
        for document in base.documents([source], Text(DataConfig()), Tally(False)):
            if document.digest():  # It is read twice, as for a store.
                found.append("".join(document.pieces()))
        assert found == list(filter(str.strip, map("\n".join, groups)))


@pytest.mark.parametrize("between", ["", "\n<|endoftext|>\n"])
def test_long_documents_are_never_held_whole(between):
    source = InPieces(lambda: ["word " * 40_000] * 90 + [between] + ["more " * 40_000] * 90)
    tracemalloc.start()
    found = base.documents([source], Text(DataConfig()), Tally(False))
    lengths = [sum(map(len, document.pieces())) for document in found]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert lengths == ([18_000_000] * 2 if between else [36_000_000]) and peak < 10_000_000


def test_a_hub_data_set_streams_its_config_and_split_up_to_a_budget():
    def shard(name, count):
        Path(f"set/{name}").parent.mkdir(parents=True, exist_ok=True)
        texts = [f"{name} {n:02}" for n in range(count)]
        pyarrow.parquet.write_table(
            pyarrow.table({"id": texts, "text": texts}), f"set/{name}.parquet"
        )
        return texts

    first, second, other = shard("en/a0", 5), shard("en/a1", 5), shard("en/t", 2)
    files = [{"split": "train", "path": "en/a*"}, {"split": "test", "path": "en/t*"}]
    write(
        "set/README.md",
        f"---\nconfigs: {json.dumps([{'config_name': 'en', 'data_files': files}])}\n---\n",
    )
    assert texts_of(prepare("hf:set:en")) == first + second
    assert texts_of(prepare("hf:set:en:test")) == other
    with pytest.raises(UserError, match=r"Could not read the data set set.*fr"):
        prepare("hf:set:fr")

    write("set/en/a2.parquet", b"never reached")
    store = prepare("hf:set:en", max_tokens=7 * 9)
    assert texts_of(store) == first + second[:2] and store.summary.reached_max_tokens


def llmc(ids, version=1):
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, version, len(ids)
    return header.tobytes() + np.array(ids, "<u2").tobytes()


@pytest.mark.parametrize("layout", ["nanogpt", "llm.c", "numpy"])
def test_existing_tokens_are_read_in_place(layout):
    train, validation = list(range(100)), list(range(200, 220))
    Path("tokens").mkdir()
    if layout == "nanogpt":
        write("tokens/train.bin", np.array(train, "<u2").tobytes())
        write("tokens/val.bin", np.array(validation, "<u2").tobytes())
        write("tokens/meta.pkl", b"not even a pickle")
        write("tokens/input.txt", "the text they came from")
    elif layout == "llm.c":
        for name, ids in {
            "train_1": train[:30],
            "train_2": train[30:],
            "val_0": validation,
        }.items():
            write(f"tokens/web_{name}.bin", llmc(ids))
    else:
        np.save("tokens/part_train.npy", np.array(train, ">i8").reshape(10, 10))
        np.save("tokens/part_val.npy", np.array(validation, "u1"))
    with pytest.raises(UserError, match=r"name no tokenizer.*--tokenizer"):
        prepare("tokens", tokenizer="bpe:300")
    store = prepare("tokens", out="store")
    assert (ids_of(store.train), ids_of(store.validation)) == (train, validation)
    assert not list(Path("store").glob("*.tokens"))


def test_nanogpts_character_ids_need_a_tokenizer_with_the_same_characters():
    text = "To be, or not to be: é\n"
    letters = sorted(set(text))
    table = {"itos": dict(enumerate(letters)), "stoi": {c: n for n, c in enumerate(letters)}}
    write("tokens/meta.pkl", pickle.dumps({"vocab_size": len(letters), **table}))
    ids = [table["stoi"][letter] for letter in text]
    paths = [write("tokens/train.bin", np.array(ids, "<u2").tobytes())]
    check_character_ids(paths, theirs := character_tokenizer([text]))
    assert theirs.decode(ids) == text
    for other in (
        None,
        byte_tokenizer(),
        character_tokenizer([text, "!"]),
        character_tokenizer("T"),
    ):
        with pytest.raises(UserError, match="holds nanoGPT's character ids"):
            check_character_ids(paths, other)


def test_token_files_mix_with_text_and_obey_the_budget():
    np.save("a.npy", np.arange(100))
    store = prepare("a.npy", max_tokens=50)
    assert (ids_of(store.train), ids_of(store.validation)) == (list(range(45)), list(range(45, 50)))
    store = prepare(write("a.txt", "abc"), "a.npy", val=[str(write("v.txt", "v"))])
    assert (ids_of(store.train), texts_of(store, store.validation)) == (
        [256, *b"abc", *range(100)],
        ["v"],
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.npy", np.array([1, 257] * 9), r"a.npy holds the id 257"),
        ("a.npy", np.array([1, -1] * 9), r"a.npy holds the id -1"),
        ("a.npy", np.array([1.5]), "integer"),
        ("a.npy", np.array([{}]), "not a plain NumPy array"),
        ("a.bin", b"odd", "odd number"),
        ("a.bin", np.arange(200, dtype="<u4").tobytes(), "32-bit"),
        ("a.bin", llmc([1, 2, 3])[:-2], "header says 3"),
        ("a.bin", llmc([1, 2, 3], version=7), "version 7"),
    ],
    ids=range(8),
)
def test_bad_token_files(name, content, message):
    np.save(name, content) if name.endswith("npy") else write(name, content)
    with pytest.raises(UserError, match=message):
        prepare(name)


def test_ids_beyond_sixteen_bits_read_back():
    characters = [chr(0x10000 + n) for n in range(70_001)]
    Path("wide").mkdir()
    with_end_of_text("char", "(?s).", [c.encode() for c in characters]).save(Path("wide"))
    path = write("a.txt", "".join(characters[n] for n in (65535, 65536, 70000)))
    store = prepare(path, tokenizer="wide")
    assert ids_of(store.train) + ids_of(store.validation) == [70001, 65535, 65536, 70000]


def test_stores_move_combine_and_keep_their_tokenizer():
    made = prepare(write("a.txt", prose(300)), out="store", tokenizer="bpe:280")
    expected = ids_of(made.train)
    shutil.move("store", "moved")
    assert ids_of(prepare("moved", tokenizer="bpe:4096").train) == expected
    both = prepare("moved", write_rows("b.jsonl", [{"text": "the cat sat"}]), tokenizer="char")
    assert both.tokenizer == made.tokenizer and ids_of(both.train)[: len(expected)] == expected
    with pytest.raises(UserError, match="another tokenizer"):
        prepare("moved", tokenizer="bytes")


def test_the_built_in_corpus_is_python_and_its_manual():
    texts = texts_of(prepare("builtin:python"))
    assert any(text.startswith('The "assert" statement') for text in texts)
    assert Path(os.__file__).read_text("utf-8") in texts


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("~/my notes/*.md", "my-notes"),
        ("a/plays.txt.gz", "plays"),
        ("https://example.org/tinyshakespeare/input.txt?x=1", "tinyshakespeare"),
        ("hf:HuggingFaceFW/fineweb:sample-10BT", "fineweb"),
        ("builtin:python", "python"),
    ],
)
def test_names_for_run_folders(source, name):
    assert short_name(source) == name
