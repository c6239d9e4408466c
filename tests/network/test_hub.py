import json
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants

import lm
from lm.files import cache_folder
from lm.network import hub
from lm.network.downloads import download
from lm.storage.huggingface import SHARD_INDEX, download_weights
from tests.helpers import prepare, texts_of, write


def test_a_download_is_fetched_once(server):
    server.pages["/a.txt"] = (200, {}, b"to be or not")
    assert texts_of(prepare(f"{server.url}/a.txt")) == ["to be or not"]
    server.pages.clear()
    assert texts_of(prepare(f"{server.url}/a.txt")) == ["to be or not"]


@pytest.mark.parametrize(
    "page",
    [
        (404, {}, b"gone"),
        (200, {"Content-Type": "text/html"}, b"<html>Sign in</html>"),
        (200, {"Content-Length": 100}, b"short"),
    ],
)
def test_a_bad_download_is_not_cached(server, page):
    server.pages["/a.txt"] = page
    with pytest.raises(lm.UserError, match="local file"):
        download(f"{server.url}/a.txt")
    assert not [path for path in cache_folder("").rglob("*") if path.is_file()]


def test_an_unreachable_hub_points_to_local_options(dead_hub, trained_run):
    with pytest.raises(lm.UserError, match=r"cannot be reached.*local folder"):
        lm.load("gpt2")
    with pytest.raises(lm.UserError, match=r"cannot be reached.*--data-dir.*--demo"):
        lm.evaluate(trained_run)


@pytest.mark.parametrize(
    ("code", "advice"), [("GatedRepo", "It is gated"), ("RepoNotFound", "Check the name.*private")]
)
def test_a_refusal_gives_the_hubs_reason_and_names_the_token(server, monkeypatch, code, advice):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    headers = {"X-Error-Code": code, "X-Error-Message": "You are not on the list."}
    server.pages["/api/models/someone/model/revision/main"] = (401, headers, b"")
    with pytest.raises(lm.UserError, match=f"not on the list.*{advice}.*HF_TOKEN"):
        lm.load("someone/model")


def test_the_hubs_client_alone_decides_whether_it_can_be_reached(dead_hub, monkeypatch):
    """It may have certificates or a proxy that no other client has."""
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: "fetched")
    assert hub.model_files("someone/model", ["config.json"]) == Path("fetched")


def test_a_cached_model_gets_the_files_that_an_earlier_download_left_out(monkeypatch):
    repository = Path(constants.HF_HUB_CACHE, "models--someone--model")
    write(repository / "refs/main", "0" * 40)
    folder, asked = write(repository / "snapshots" / ("0" * 40) / "vocab", "").parent, []
    listed = [SimpleNamespace(path=path) for path in ("vocab", "template", "weights")]
    monkeypatch.setattr(huggingface_hub, "get_cached_repo_tree", lambda *_, **__: listed)
    wanted = "someone/model", ["vocab"], ["template", "absent"]
    assert hub.model_files(*wanted) == folder  # Offline, it goes on without.

    def snapshot_download(name, revision, allow_patterns):
        asked.append((revision, allow_patterns))
        write(folder / allow_patterns[0], "")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    assert hub.model_files(*wanted) == hub.model_files(*wanted) == folder
    assert asked == [("0" * 40, ["template"])]


@pytest.mark.parametrize("name", ["runs/typo", "typo", "./a/b", "a/b/c"])
def test_a_mistyped_path_is_not_sent_to_the_hub(name):
    with pytest.raises(lm.UserError, match="does not exist"):
        lm.load(name)


def test_a_partly_downloaded_model_gets_its_missing_shards(monkeypatch):
    repository = Path(constants.HF_HUB_CACHE, "models--someone--model")
    write(repository / "refs/main", "0" * 40)
    folder, asked = repository / "snapshots" / ("0" * 40), []
    write(folder / SHARD_INDEX, json.dumps({"weight_map": {"a": "one.st", "b": "two.st"}}))
    write(folder / "one.st", "")

    def snapshot_download(name, allow_patterns):
        asked.append((name, allow_patterns))
        return write(folder / allow_patterns[0], "").parent

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    assert download_weights("someone/model") == download_weights("someone/model") == folder
    assert asked == [("someone/model", ["two.st"])]
