import base64
import json
import re
import shutil
import socket
import traceback
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

import lm
from lm.config import addresses
from lm.config.addresses import redact, with_secrets, without_secrets
from lm.config.data import DataConfig
from lm.files import cache_folder
from lm.objectives.settings import load_config
from tests.helpers import (
    QUICK,
    as_arguments,
    finish,
    prepare,
    prose,
    read_rows,
    start,
    texts_of,
    write,
)
from tests.outputs import files_holding

PASSWORD, TOKEN = "opensesame", "abracadabra"


def whole(remote, name, password=PASSWORD, token=TOKEN):
    return f"{remote.url.replace('//', f'//ali:{password}@')}/{name}?token={token}"


@pytest.fixture
def guarded(remote):
    """It wants the password and the token. Each path has its own text."""

    def refuse(request):
        login = base64.b64decode(request.headers.get("Authorization", " ").split(" ")[1]).decode()
        return None if login.startswith(f"ali:{PASSWORD}") and TOKEN in request.path else 401

    remote.refuse = refuse
    remote.plain = lambda request: prose(400, seed=urlsplit(request.path).path).encode()
    return remote


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("https://ali:SECRET@host/x?token=SECRET", "https://***@host/x?token=***"),
        ("HTTPS://SECRET@host:8080/x", "https://***@host:8080/x"),
        ("https://a@b.org:SECRET@[::1]/x", "https://***@[::1]/x"),
        ("https://ali:SE/CR#ET?@host/x", "https://***@host/x"),
        ("https://host/x?part=2&anything=SECRET#SECRET", "https://host/x?part=2&anything=***"),
        ("https://host/x?v=1;sig=SECRET", "https://host/x?v=***"),
        ("https://host/x?SECRET==", "https://host/x?***"),
        ("s3://key:SECRET@bucket/x", "s3://***@bucket/x"),
        (str(Path("https://ali:SECRET@host/x")), "https:/***@host/x"),
    ],
)
def test_an_address_is_split_from_its_secrets(given, shown):
    name = without_secrets(given)
    assert name.partition("#")[0] == shown and without_secrets(name) == name
    assert redact(f"See {given}, or {name}.") == f"See {shown}, or {name}."
    assert without_secrets(with_secrets(name)).partition("#")[0] == shown


@pytest.mark.parametrize(
    "name", ["https://host/a@1/x?download=true", "notes/*?.md", "hf:a/b@v1", "hf:/a@b", "C:/a@b"]
)
def test_what_has_no_secret_stays_as_it_is(name):
    assert without_secrets(name) == redact(name) == with_secrets(name) == name


@pytest.mark.parametrize("key", ["part", "key"])
def test_addresses_that_differ_only_in_their_query_are_two_sources(remote, key):
    remote.plain = lambda request: parse_qs(urlsplit(request.path).query)[key][0].encode() * 9
    store = prepare(*(f"{remote.url}/x.txt?{key}={value}" for value in "12"), val=[])
    assert [
        set(store.tokenizer.decode(s.train.read(1, 5).tolist())) for s in store.by_source()
    ] == [
        {"1"},
        {"2"},
    ]
    assert len(set(store.sources)) == 2


def test_a_password_with_reserved_characters_reaches_the_server(guarded):
    assert texts_of(prepare(whole(guarded, "a.txt", password=f"{PASSWORD}/#?")))


def test_no_setting_holds_a_secret(remote):
    address = whole(remote, "a.txt")
    keys = f'sources = "{address}"\nval = ["{address}"]\n'
    keys += "".join(f'{key} = ["{address}", "{address}"]\n' for key in ("pairs", "val_pairs"))
    shown = str(load_config(write("mine.toml", f"[data]\n{keys}")).flat())
    assert shown.count("token=***") == 6 and PASSWORD not in shown and TOKEN not in shown


def test_no_error_or_traceback_holds_a_secret(guarded, capsys):
    address = whole(guarded, "a.txt")
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        dead = address.replace(str(guarded.server_port), str(reserved.getsockname()[1]))
        for mistake in (
            lambda: prepare(dead),
            lambda: prepare(address.replace("ali", "eve")),
            lambda: prepare(address.replace("http", "ftp")),
            lambda: prepare(address.replace("127.0.0.1", "[")),
            lambda: prepare(Path(address)),
            lambda: lm.load(address),
            lambda: lm.train(address),
            lambda: lm.train(data=address, init=address),
            lambda: lm.train(overrides={"data.pairs": address}),
            lambda: lm.train(overrides={"data.source": address}),
            lambda: DataConfig(sources=address, weights=[0]),
        ):
            with pytest.raises(ValueError) as caught:
                mistake()
            shown = "".join(traceback.format_exception(caught.value)) + capsys.readouterr().err
            assert PASSWORD not in shown and TOKEN not in shown


@pytest.mark.slow
def test_a_run_keeps_no_secret_and_asks_again_only_when_it_must(guarded):
    sources = [f"--data={whole(guarded, name)}" for name in ("a.txt", "b.txt")]
    settings = as_arguments(QUICK | {"log.tensorboard": True, "checkpoint.every": 2})
    shown = "".join(finish(start("lm", "train", *sources, *settings, "--stop-at=2")))
    run = Path("runs/tiny-a")
    lm.report(run), lm.export(run, "exported")
    branch = {"branch": run / "checkpoints/2", "stop_at": 3, "devices": 1}
    lm.train(out="cached", **branch)
    assert "token=***" in shown and PASSWORD not in shown and TOKEN not in shown
    assert not files_holding([PASSWORD, TOKEN], ".", cache_folder(""))

    shutil.rmtree(cache_folder(""))
    addresses._whole_addresses.clear()
    with pytest.raises(lm.UserError, match="Give the whole address again"):
        lm.train(out="uncached", **branch)
    renewed = [whole(guarded, name, token=f"{TOKEN}2") for name in ("a.txt", "b.txt")]
    assert lm.train(data=renewed, overrides=QUICK, devices=1).step == 6


@pytest.mark.slow
def test_what_an_earlier_release_stored_is_not_shown_again(capsys):
    sources = [write(name, prose(400, name)) for name in ("first.txt", "second.txt")]
    lm.train(data=sources, out="run", overrides=QUICK, stop_at=2, devices=1)
    address = f"http://ali:{PASSWORD}@127.0.0.1/a.txt?token={TOKEN}"
    for path in (Path("run/config.json"), Path("run/metrics.jsonl")):
        write(path, path.read_text().replace("first.txt", address))
    loss = read_rows("run/metrics.jsonl")[-1][f"val_loss/{address}"]
    page = lm.report("run", out="out/report.html").read_text()
    assert re.search(rf"token=\*\*\*#\w+</bdi></th><td>{loss:.4f}", page)
    lm.export("run", "out/exported")
    write("out/scores.json", json.dumps(lm.score("run", devices=1)))
    lm.train(data=sources, out="run", overrides=QUICK, devices=1)
    write("out/new.json", json.dumps(read_rows("run/metrics.jsonl")[2:]))
    shutil.copy("run/config.json", "out")
    write("out/terminal.txt", capsys.readouterr().err)
    assert not files_holding([PASSWORD, TOKEN], "out")
