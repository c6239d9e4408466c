"""The pages in a real browser: the Chromium or Chrome that is on the PATH."""

import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

import lm
from tests.helpers import write, write_rows

TEXT = "</script><img src=x onerror=alert(1)> The cat 猫 sat 👩‍🔬 שלום\nend"
WIDTHS = (1280, 390)  # a laptop and a phone


@pytest.fixture
def visit(browser):
    """Opens a file. A page that raises, complains, shows a dialog or fetches anything fails."""
    page, problems = browser.new_page(offline=True), []
    for event in ("pageerror", "console", "dialog"):
        page.on(event, lambda problem: problems.append(problem))
    page.on("request", lambda r: r.is_navigation_request() or problems.append(r.url))

    def visit(path, width=1280):
        page.set_viewport_size({"width": width, "height": 720})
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


def test_a_berts_page_looks_both_ways_and_a_classifiers_predicts_nothing(visit, classifier):
    maps = lm.attention(classifier.with_name("base"), "the [MASK]at", out="maps.html")
    page = visit("maps.html")
    page.locator("#tokens button").nth(2).hover()
    assert_shows(page, maps, 0, 0, 2)
    assert "cannot see" not in page.inner_text("main")
    lm.attention(classifier, "a yum", out="labels.html")
    text = visit("labels.html").inner_text("main").lower()
    assert "surprise" not in text and "expects" not in text and "attends most to" in text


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


def scrolls_sideways(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


def assert_labels_fit(page, tokens):
    """Each label that shows is centred on its own row or column, and clear of the next."""
    canvas, counts = page.locator("#large").bounding_box(), set()
    for axis, start, size in (("rows", "y", "height"), ("columns", "x", "width")):
        labels = page.locator(f"#{axis} bdi").evaluate_all(
            """all => all.map((e, n) => [n, e.textContent, e.getBoundingClientRect().toJSON()])
            .filter(([n]) => getComputedStyle(all[n]).visibility === "visible")"""
        )
        for n, text, box in labels:
            middle = canvas[start] + (n + 0.5) * canvas[size] / len(tokens)
            assert text == tokens[n] and box[size] >= 12
            assert box[start] + box[size] / 2 == pytest.approx(middle, abs=2)
        assert all(a[start] + a[size] <= b[start] for (*_, a), (*_, b) in pairwise(labels))
        counts.add(len(labels))
    [count] = counts
    return count


@pytest.mark.parametrize("text", ["The cat sat", TEXT * 4 + "=" * 64], ids=["short", "long"])
def test_the_large_map_is_labelled_at_any_width(gpt2, visit, text):
    maps = lm.attention(gpt2, text, out="maps.html", layer=4, head=11)
    count = len(maps.tokens)
    for width in WIDTHS:
        page = visit("maps.html", width)
        assert assert_labels_fit(page, maps.tokens) == count and not scrolls_sideways(page)
        cell = page.locator("#large").bounding_box()["width"] / count
        page.locator("#large").click(position={"x": 1.5 * cell, "y": 2.5 * cell})
        assert_shows(page, maps, 4, 11, 2)
        said = page.inner_text("#cell").split()
        assert (said[0], said[-1]) == (maps.tokens[2], maps.tokens[1])
        assert float(said[2][:-1]) == pytest.approx(100 * maps.weights[4, 11, 2, 1], abs=0.06)

        assert page.is_visible("#fit") == (count > 100)
        if count > 100:
            page.check("#fit")
            assert 10 < assert_labels_fit(page, maps.tokens) < count
            assert page.locator("#map").evaluate("e => e.scrollWidth <= e.clientWidth")


def test_the_zero_shot_page_fits_any_width(trained_run, visit):
    run = Path(shutil.copytree(trained_run, "a_run_with_a_name_too_long_for_a_phone_" * 2))
    write_rows("d.jsonl", [{"text": TEXT + "w" * 200}] * 2)
    task = write(
        f"{'mine' * 20}.toml", f'kind = "perplexity"\ndata = "d.jsonl"\ndescription = {TEXT[:40]!r}'
    )
    lm.evaluate([run / "checkpoints", run], ["cnn_dailymail", task], demo=True, out="out")
    for width in WIDTHS:
        page = visit("out/report.html", width)
        page.locator("details").evaluate_all("all => all.forEach(e => e.open = true)")
        assert not scrolls_sideways(page) and TEXT[:40] in page.inner_text("body")
        assert page.locator(".wide").evaluate_all(
            "a => a.every(e => e.scrollWidth <= e.clientWidth)"
        )
        [figure] = page.locator("img").all()
        # A figure that is shrunk much has labels too small to read.
        assert figure.evaluate("i => i.width / i.naturalWidth") > 0.85
        assert figure.evaluate("i => i.height > i.width") == (width == 390)


def test_a_run_report_switches_its_axis(trained_run, visit):
    page = visit(lm.report(trained_run, against="tokens"))
    for axis in ("tokens", "time", "steps"):
        shown = page.locator("img:visible")
        assert shown.get_attribute("alt").endswith(axis) and shown.evaluate("i => i.naturalWidth")
        page.locator("input:checked").press("ArrowRight")


def test_an_encoder_decoders_three_maps(translator, visit):
    maps = lm.attention(translator, "un <b>été", target="SUN </script>", out="maps.html")
    page = visit("maps.html")
    kinds = [
        (maps.alignment, maps.target_words, maps.source_words),
        (maps.encoder_weights, maps.source_tokens, maps.source_tokens),
        (maps.weights, maps.tokens, maps.tokens),
    ]
    for section, (weights, targets, sources) in zip(
        page.locator("section").all(), kinds, strict=True
    ):
        assert section.locator("tbody th").all_inner_texts() == targets
        assert section.locator("thead th").all_inner_texts() == sources
        section.get_by_label("The mean of all heads").check()
        for expected in (weights.mean(axis=(0, 1)), weights[0, 0]):
            section.locator("tbody tr").nth(2).locator("td").nth(1).hover()
            said = section.locator("figcaption").inner_text()
            share = float(said.split(" gives ")[1].split("%")[0])
            assert share == pytest.approx(100 * expected[2, 1], abs=0.06)
            section.get_by_label("The mean of all heads").press("ArrowRight")
    assert not page.locator("b").count()
    assert visit("maps.html", 390).evaluate("document.documentElement.scrollWidth") <= 390
