import json
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import save

import lm
from lm.config.model import ModelConfig
from lm.exchange.hf.weight_files import SHARD_INDEX
from lm.exchange.models import find_model
from lm.files import cache_folder
from lm.network.downloads import download
from lm.tokenizer.bpe import byte_tokenizer
from lm.tokenizer.build import named_tokenizer
from lm.tokenizer.export import write_huggingface_tokenizer
from tests.exchange.test_huggingface import CONFIG, their_tensors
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


def model_files(version):
    """Each file of one version shows which it is, and none fits another's."""
    tensors = their_tensors() | {"wte.weight": np.full((257 + version, 8), version, "f4")}
    config = CONFIG | {"vocab_size": 257 + version}
    folder = Path(f"version{version}")
    write(folder / "config.json", json.dumps(config))
    tokenizer = byte_tokenizer().with_metadata(chat_template=f"version {version}")
    write_huggingface_tokenizer(tokenizer, folder, ModelConfig())
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    index = {"weight_map": {name: f"part{n % 2}.st" for n, name in enumerate(tensors)}}
    for part in ("part0.st", "part1.st"):
        files[part] = save({k: v for k, v in tensors.items() if index["weight_map"][k] == part})
    return files | {SHARD_INDEX: json.dumps(index).encode()}


def versions_in(model):
    weight = model.read_parameters()["tokens.embedding"][0, 0]
    return {model.config.vocab_size - 257, int(model.tokenizer.chat_template[-1]), weight}


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def test_all_of_a_models_files_are_of_one_commit(remote, monkeypatch):
    first = remote.push("someone/model", model_files(1))
    huggingface_hub.hf_hub_download("someone/model", "config.json")  # as another program may
    remote.push("someone/model", model_files(2))
    opened = find_model("someone/model")
    remote.push("someone/model", model_files(3))
    assert versions_in(find_model("someone/model@main")) == {3}
    assert versions_in(opened) == {1} and opened.locate()[0] == f"someone/model@{first}"

    asked = len(remote.requests)
    assert versions_in(find_model("someone/model")) == {3} and len(remote.requests) == asked
    go_offline(monkeypatch)
    assert versions_in(find_model(f"someone/model@{first}")) == {1}
    assert versions_in(find_model("someone/model@main")) == {3}


@pytest.mark.parametrize("file", ["chat_template.jinja", "part1.st"])
def test_a_file_that_the_cache_lacks_is_fetched_and_never_done_without(remote, monkeypatch, file):
    remote.push("someone/model", model_files(1))
    huggingface_hub.snapshot_download("someone/model", ignore_patterns=[file])
    remote.push("someone/model", model_files(2))
    with monkeypatch.context() as offline, pytest.raises(lm.UserError, match=f"{file}.*reached"):
        go_offline(offline)
        versions_in(find_model("someone/model"))
    assert versions_in(find_model("someone/model")) == {1}


def test_a_cached_commit_that_the_hub_has_lost_names_the_way_on(remote):
    lost = remote.push("someone/model", model_files(1))
    opened = find_model("someone/model")
    remote.push("someone/model", model_files(2))
    del remote.refs["someone/model", lost]
    with pytest.raises(lm.UserError, match="give someone/model@main"):
        opened.read_parameters()


def test_a_short_name_opens_if_the_hub_redirects_it(remote, monkeypatch):
    remote.push("someone/model", model_files(1))
    remote.moved["old-name"] = "someone/model"
    assert versions_in(find_model("old-name")) == {1}
    assert named_tokenizer("old-name").chat_template == "version 1"
    with pytest.raises(lm.UserError, match=r"here or on the hub\. Did you mean version1"):
        find_model("versoin1")
    go_offline(monkeypatch)
    assert versions_in(find_model("old-name")) == {1}


def test_a_gguf_file_is_not_taken_for_a_name_on_the_hub(remote):
    Path("model.gguf").write_bytes(b"GGUF")
    with pytest.raises(lm.UserError, match=r"writes for llama\.cpp and does not read"):
        find_model("model.gguf")


def test_the_hubs_list_of_files_is_judged_like_a_folder(remote):
    remote.push("someone/both", model_files(1) | {"adapter_config.json": b"{}"})
    remote.push("someone/adapter", {"adapter_config.json": b"{}"})
    with pytest.raises(lm.UserError, match=r"someone/both has adapter_config\.json"):
        find_model("someone/both")
    with pytest.raises(lm.UserError, match="is an adapter for PEFT"):
        find_model("someone/adapter")
    remote.push("someone/model", model_files(1) | {"1_Pooling/config.json": b"[]", "a.onnx": b""})
    [(name, path)] = find_model("someone/model").read_extras().files.items()
    assert (name, path.read_bytes()) == ("1_Pooling/config.json", b"[]")


@pytest.mark.parametrize("name", ["runs/typo", "notes", "./a/b", "a/b/c", "my model"])
def test_a_mistyped_path_is_not_sent_to_the_hub(remote, name):
    Path("runs/notes").mkdir(parents=True)
    with pytest.raises(lm.UserError, match="does not exist"):
        lm.load(name)
    assert not remote.requests
