import pytest

import lm
from lm import hub
from lm.files import cache_folder
from tests.helpers import prepare, texts_of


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
        hub.download(f"{server.url}/a.txt")
    assert not [path for path in cache_folder("").rglob("*") if path.is_file()]


def test_an_unreachable_hub_points_to_local_options(dead_hub):
    with pytest.raises(lm.UserError, match=r"cannot be reached.*local folder"):
        lm.load("gpt2")
    with pytest.raises(lm.UserError, match=r"cannot be reached.*--data-dir.*--demo"):
        lm.evaluate("gpt2")


@pytest.mark.parametrize("name", ["runs/typo", "typo", "./a/b", "a/b/c"])
def test_a_mistyped_path_is_not_sent_to_the_hub(name):
    with pytest.raises(lm.UserError, match="does not exist"):
        lm.load(name)
