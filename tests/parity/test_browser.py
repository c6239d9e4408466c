"""The pages in a real browser: the Chromium or Chrome that is on the PATH."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import lm

TEXT = "</script><img src=x onerror=alert(1)> The cat 猫 sat 👩‍🔬 שלום\nend"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
QUIET += ["--disable-quic", "--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND"]


@pytest.fixture(scope="module")
def browser():
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    if not (program := next(found, None)):
        pytest.skip("there is no chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def visit(browser):
    """Opens a file. A page that raises, complains, shows a dialog or fetches anything fails."""
    page, problems = browser.new_page(offline=True), []
    for event in ("pageerror", "console", "dialog"):
        page.on(event, lambda problem: problems.append(problem))
    page.on("request", lambda r: r.is_navigation_request() or problems.append(r.url))

    def visit(path):
        page.goto(Path(path).absolute().as_uri())
        return page

    yield visit
    page.close()
    assert not problems


def rows(page, table):
    return [row.split("\t") for row in page.locator(f"#{table} tr").all_inner_texts()]


def assert_shows(page, maps, layer, head, token):
    assert page.inner_text("#head-name") == f"Layer {layer}, head {head}"
    assert page.inner_text("#token") == maps.tokens[token]
    weights, attended = maps.weights[layer, head, token], rows(page, "attended")
    largest = np.sort(weights[weights >= 0.0005])[::-1][:5]
    for (text, place, share), expected in zip(attended, largest, strict=True):
        assert text == maps.tokens[int(place.split()[1])]
        assert weights[int(place.split()[1])] == pytest.approx(expected, abs=1e-4)
        assert float(share[:-1]) == pytest.approx(100 * expected, abs=0.06)
    assert [row[0] for row in rows(page, "predicted")] == [t for t, _ in maps.predictions[token]]
    if token:
        assert page.inner_text("#surprise").startswith(f"{maps.surprise[token]:.2f} bits")


def test_pointing_at_a_token_in_any_script(gpt2, visit):
    maps = lm.attention(gpt2, TEXT, out="maps.html")
    page = visit("maps.html")
    tokens = page.locator("#tokens button")
    assert tokens.all_inner_texts() == maps.tokens and not page.locator("img").count()
    assert page.locator("#heads canvas").count() == 144
    page.get_by_label("Layer 4, head 11").click()
    for token in (3, next(n for n, text in enumerate(maps.tokens) if "👩" in text)):
        tokens.nth(token).hover()
        assert_shows(page, maps, 4, 11, token)

    tokens.nth(5).click()
    tokens.nth(9).hover()
    assert_shows(page, maps, 4, 11, 9)
    page.get_by_label("Layer 0, head 3").click()
    assert_shows(page, maps, 0, 3, 5)
    assert page.text_content("#text") == TEXT

    # This head looks at the token before, so its small map is dark just below the diagonal.
    red = page.get_by_label("Layer 4, head 11").evaluate(
        "b => [...b.firstChild.getContext('2d').getImageData(0, 9, 10, 1).data]"
    )[::4]
    assert np.argmin(red) == maps.weights[4, 11, 9].argmax() == 8


def test_the_keyboard_alone(gpt2, visit):
    maps = lm.attention(gpt2, TEXT, out="maps.html", layer=1, head=2)
    page, last = visit("maps.html"), len(maps.ids) - 1
    for keys, expected in (
        ("Tab ArrowDown ArrowRight", (2, 3, last)),
        ("Tab ArrowLeft ArrowLeft", (2, 3, last - 2)),
        ("Home ArrowLeft", (2, 3, 0)),
        ("ArrowRight Shift+Tab End", (11, 11, 1)),
    ):
        for key in keys.split():
            page.keyboard.press(key)
        assert_shows(page, maps, *expected)


def test_a_run_report_switches_its_axis(trained_run, visit):
    page = visit(lm.report(trained_run, against="tokens"))
    for axis in ("tokens", "time", "steps"):
        shown = page.locator("img:visible")
        assert shown.get_attribute("alt").endswith(axis) and shown.evaluate("i => i.naturalWidth")
        page.locator("input:checked").press("ArrowRight")
