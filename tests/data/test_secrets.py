"""Every key here is put together at run time, so that no scanner takes the file for a leak."""

import json
import random
from pathlib import Path

import pytest

from bench.secrets import fake_secrets
from lm.config.data import DataConfig
from lm.data.formats.choosing import format_for
from lm.data.formats.text import Text
from lm.data.names import resolve
from lm.errors import UserError
from lm.ingest.readers import secrets
from lm.ingest.readers.secrets import MASK, masked
from lm.ingest.sources import base, contents, cutting
from lm.ingest.summary import Tally
from tests.data.test_folders import LAYOUTS, lay_out, read
from tests.helpers import prepare, prose, texts_of, write, write_rows

FAKES = fake_secrets(random.Random(0))
KEY, PRIVATE_KEY = FAKES["GitHub"][0], FAKES["private key"][0]


@pytest.mark.parametrize("kind", FAKES)
def test_each_kind_is_masked_wherever_it_lies(kind):
    secret, around = FAKES[kind]
    for before in ("", "“雨”", *("word " * 600 + " " * n for n in range(8))):
        for after in ("", " and so on, é"):
            text = before + around + after
            assert secrets.mask_and_count(text.format(secret)) == (text.format(MASK), 1)


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"private_key": PRIVATE_KEY}),
        PRIVATE_KEY.replace("\n", "\n    "),
        PRIVATE_KEY.replace("\n", "\n> "),
        PRIVATE_KEY.replace("\n", " "),
        PRIVATE_KEY.replace("\n", "\nProc-Type: 4,ENCRYPTED\n\n", 1),
        PRIVATE_KEY.rpartition("\n")[0],
    ],
    ids=range(6),
)
def test_a_private_key_is_masked_however_it_was_pasted(text):
    assert MASK in masked(text)
    assert not any(line[:12] in masked(text) for line in PRIVATE_KEY.split("\n")[1:-2])


@pytest.mark.parametrize(
    "text",
    [
        "The password: swordfish. The key: understanding. A token: appreciation.",
        "password = args.password1; token = get_token_from_environment(); key=lambda x: x[1]",
        "RegEnumKey = win32api.RegEnumKey; secret = base64.b64encode(secret)",
        "API_KEY=your_api_key_goes_here DB_PASSWORD=${DB_PASSWORD} password: <your-password-1>",
        "commit " + "3f786850e387550fdab8" * 2 + ", at https://example.org:8080/a@b",
        "https://user:password@example.org and a task-queue-with-a-very-long-name",
        "pip install sk-learn-and-other-useful-libraries; public_key: " + "a1B2c3D4" * 4,
        f"if line == '{PRIVATE_KEY.splitlines()[0]}': wait_for('{PRIVATE_KEY.splitlines()[-1]}')",
    ],
    ids=range(8),
)
def test_words_and_code_are_left_alone(text):
    assert masked(text) == text


@pytest.mark.parametrize("layout", LAYOUTS)
def test_files_of_secrets_are_left_out_and_named(layout):
    by_name = ["id_ed25519", "a/server.pem", "prod.env", "credentials.json", "a/secrets.yaml.bak"]
    files = dict.fromkeys(by_name, "x") | {"deploy": PRIVATE_KEY + "\n"}
    files["project-1.json"] = json.dumps({"type": "service" + "_account", "project_id": "p"})
    notes = {"secrets.md": "a", "environment.txt": "b", "c.txt": f"{PRIVATE_KEY}\nis the old one"}
    assert read(*lay_out(files | notes, layout)) == (
        [f"{MASK}\nis the old one", "a", "b"],
        {"files of keys and passwords": sorted(files)},
    )


def test_no_key_reaches_the_tokenizer_the_store_or_the_terminal(capsys):
    write("notes/a.txt", f"{prose(50)} {KEY} " * 30)
    write_rows("notes/b.jsonl", [{"text": f"cell {KEY}"}, {KEY: "a row with no text"}])
    with pytest.raises(UserError, match="there is no column") as error:
        prepare("notes")
    store = prepare("notes", out="store", tokenizer="bpe:400", skip_broken=True)
    assert "".join(texts_of(store)).count(MASK) == store.summary.secrets == 31
    shown = capsys.readouterr().err
    assert f"replaced by {MASK} (31). Documents (2): notes/a.txt; notes/b.jsonl, line 1" in shown
    pieces = [store.tokenizer.piece(n) for n in range(store.tokenizer.vocab_size)]
    assert not [piece for piece in pieces if len(piece) > 2 and piece in KEY.encode()]
    stored = "".join(path.read_text("utf-8") for path in Path("store").glob("*.json"))
    assert KEY[4:12].lower() not in f"{error.value}{shown}{stored}".lower()


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"q": f"Is {KEY} valid?", "a": f"No: {KEY}"}, {"prompt": "{q}\n", "answer": "{a}"}),
        (
            {"a": f"one {KEY}", "b": KEY, "y": "yes"},
            {"column": "a", "second_column": "b", "label": "y"},
        ),
        (
            {"messages": [{"role": role, "content": KEY} for role in ("user", "assistant")]},
            {"answers_only": True},
        ),
    ],
    ids=["templates", "labels", "chat"],
)
def test_examples_are_masked_in_every_field(row, options):
    sources = resolve(str(write_rows("a.jsonl", [row])), (), tally := Tally(False))
    [example] = base.documents(sources, format_for(DataConfig(**options)), tally)
    everything = f"{example!r} {list(example.pieces())}"
    assert KEY not in everything and MASK in example.prompt and tally.summary.secrets == 2


def test_secrets_that_straddle_pieces_are_masked():
    generator = random.Random(0)
    arounds = [f"{prose(900, n)} {around} " for n, (_, around) in enumerate(FAKES.values())]
    text = "".join(arounds).format(*(secret for secret, _ in FAKES.values()))
    expected = "".join(arounds).replace("{}", MASK)
    for start, end in secrets.find(text):
        for at in (generator.randrange(start + 1, end), start, start - 2):
            for edge in (at, at + secrets.LONGEST):  # where a piece ends, and where the wait starts
                pieces = cutting.MaskedPieces(
                    lambda edge=edge: [text[:edge], text[edge:]], "a", tally := Tally(False)
                )
                assert "".join(pieces()) == expected and tally.summary.secrets == len(FAKES)


def test_a_long_files_secrets_are_counted_once_and_masked_before_it_is_split(monkeypatch):
    monkeypatch.setattr(contents, "BLOCK", 1000)
    monkeypatch.setattr(cutting, "HELD_IN_MEMORY", 1000)
    text = "{}\n".join(prose(8000, seed) for seed in range(4)).replace("{}", " {}")
    path = write("a.txt", text.format(KEY, PRIVATE_KEY, KEY))
    whole, lines = prepare(path, val=[str(write("v.txt", "v"))]), prepare(path, split_on="\n")
    assert texts_of(whole, whole.train) == [text.replace("{}", MASK)]
    assert whole.summary.secrets == lines.summary.secrets == 3 and whole.summary.masked.count == 1


def test_a_resumed_build_does_not_count_a_long_files_secrets_again(monkeypatch):
    monkeypatch.setattr(contents, "BLOCK", 1000)
    monkeypatch.setattr(cutting, "HELD_IN_MEMORY", 1000)
    sources = resolve(str(write("a.txt", f"{prose(30_000)} {KEY}")), (), tally := Tally(False))
    tally.muted = True  # as on the way back to where it stopped
    document = next(found := base.documents(sources, Text(DataConfig()), tally))
    tally.muted = False
    assert "".join(document.pieces()).endswith(MASK) and not list(found)
    assert tally.summary.secrets == 0
