"""`lm serve` with its real users: lm-evaluation-harness, and its page in a browser."""

import re
import threading
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect
from scipy.special import softmax

import lm
from bench.serving_harness import TASKS, first_rows, harness_scores, our_scores
from lm.inference import decoding
from lm.tokenizer.bpe import BpeTokenizer
from tests import reference
from tests.helpers import random_parameters
from tests.parity.test_browser import WIDTHS
from tests.serving.running import CONFIG, random_model, serving, wait_until

MARKUP = "</div><img src=x onerror=alert(1)><script>alert(2)</script>"
expect.set_options(timeout=30_000)


def test_the_harness_gets_the_scores_of_lm_zeroshot(real_data, tmp_path):
    data, model = first_rows(real_data / "benchmarks", tmp_path / "data", 8), lm.load("distilgpt2")
    with serving(model._loaded, slots=2048) as served:
        theirs = harness_scores(served.url, data)
    lm.evaluate([model], tasks=list(TASKS), data_dir=data, out="results")
    ours = our_scores(Path("results"))
    assert theirs == pytest.approx({key: ours[key] for key in theirs}, rel=1e-4)
    assert 0 < theirs["lambada", "acc"] < 100


@pytest.fixture(scope="module")
def loaded():
    return random_model()


@pytest.fixture
def page(browser, loaded):
    """It has been unlocked by keyboard. A page that raises, or asks another server, fails."""
    page, problems = browser.new_page(viewport={"width": WIDTHS[-1], "height": 720}), []
    with serving(loaded, key="s3cret") as page.served:
        url = page.served.url
        for event in ("pageerror", "dialog"):
            page.on(event, lambda problem: problems.append(problem))
        page.on("console", lambda note: "status of 40" in note.text or problems.append(note.text))
        page.on("request", lambda r: r.url.startswith(f"{url}/") or problems.append(r.url))
        page.goto(url)
        expect(page.locator("#key")).to_be_focused()
        type_and_send(page, "wrong")
        expect(page.locator("#status")).to_have_text("That key is wrong.")
        page.keyboard.press("Control+A")
        type_and_send(page, "s3cret")
        expect(page.locator("#prompt")).to_be_focused()
        yield page
        page.close()
    assert not problems


def type_and_send(page, text):
    page.keyboard.insert_text(text)
    page.keyboard.press("Enter")


def set_up(page, mode="chat", **settings):
    page.click("summary")
    page.select_option("#mode", mode)
    for name, value in settings.items():
        page.fill(f"#{name.replace('_', '-')}", str(value))
    page.click("summary")
    page.focus("#prompt")


def say(page, text):
    """Returns the text of the reply."""
    count = page.locator(".reply").count()
    type_and_send(page, text)
    expect(page.locator(".reply")).to_have_count(count + 1)
    expect(page.locator("#send")).to_have_text("Send")
    return "".join(page.locator(".reply").last.locator(".token").all_text_contents())


def test_a_chat_remembers_its_turns_until_they_outgrow_the_context(page, loaded):
    model, messages, options = lm.Model(loaded), [], {"max_tokens": 8, "seed": 1}
    set_up(page, **options)
    for text in ("Hello " * 4, "Again " * 4):
        messages.append({"role": "user", "content": text})
        messages.append({"role": "assistant", "content": say(page, text)})
        assert messages[-1]["content"] == model.generate(messages[:-1], **options)
    expect(page.locator(".dropped")).to_have_count(0)
    say(page, "x" * 60)
    expect(page.locator(".dropped")).to_have_count(2)

    type_and_send(page, "x" * 200)
    expect(page.locator("#status")).to_contain_text("the context holds 128")
    expect(page.locator("#prompt")).to_have_value("x" * 200)
    assert page.locator(".turn").count() == 6
    assert page.evaluate("document.documentElement.scrollWidth") == WIDTHS[-1]


def test_each_token_shows_its_probability_and_its_runners_up(page, loaded, monkeypatch):
    monkeypatch.setattr(BpeTokenizer, "piece", lambda _, token: f"{token} {MARKUP}".encode())
    set_up(page, "continue", max_tokens=4, temperature=0)
    page.check("#colour")
    page.focus("#prompt")
    assert say(page, MARKUP).count(MARKUP) == 4 and page.inner_text(".given") == MARKUP
    ids = [int(text.split()[0]) for text in page.locator(".reply .token").all_text_contents()]
    logits = reference.logits(CONFIG, random_parameters(CONFIG), [*MARKUP.encode(), *ids])
    page.keyboard.press("Shift+Tab")
    for n, shares in enumerate(softmax(logits[-5:-1], axis=1)):
        token = page.locator(".reply .token").nth(n)
        expect(token).to_be_focused()
        band = sum(shares.max() <= least for least in (0.5, 0.1, 0.01))
        expect(token).to_have_class(f"token p{band} selected")
        rows = page.locator("#runners-up tr").all_text_contents()
        best = np.argsort(-shares)[:5]
        assert [int(re.match(r'"(\d+)', row)[1]) for row in rows] == best.tolist()
        shown = [float(re.search(r"([\d.]+)%", row)[1]) for row in rows]
        assert shown == pytest.approx(100 * shares[best], abs=0.06)
        page.keyboard.press("ArrowRight")
    assert page.locator("img, body script").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == WIDTHS[-1]


def test_text_shows_as_it_comes_and_escape_stops_the_model(page, monkeypatch):
    steps, step = threading.Semaphore(3), decoding.step
    monkeypatch.setattr(decoding, "step", lambda *given: steps.acquire() and step(*given))
    monkeypatch.setattr(BpeTokenizer, "piece", lambda *_: b"word ")
    worker = page.served.service.worker
    try:
        set_up(page, "continue", max_tokens=5000, temperature=0)
        type_and_send(page, "a")
        expect(page.locator(".reply .token")).to_have_count(3)
        expect(page.locator("#send")).to_have_text("Stop")
        page.keyboard.press("Escape")
        expect(page.locator(".ending")).to_have_text("You stopped it.")
        wait_until(lambda: not worker._commands.empty())
        steps.release()
        wait_until(lambda: not worker.scheduler.has_work)
    finally:
        steps.release(5000)
