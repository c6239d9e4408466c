import json
import random
from pathlib import Path
from types import SimpleNamespace

import pytest

import lm
from lm import UserError
from tests.helpers import texts_of, write
from tests.scale.corpora import WORDS, page, prepare, write_tables

DEDUPE, FILTER = {"dedupe": True}, {"filter": "fineweb"}
pytestmark = pytest.mark.usefixtures("in_process")


def similarity(one, other):
    def runs(text):
        words = text.lower().replace(".", "").split()
        return {tuple(words[n : n + 5]) for n in range(len(words) - 4)}

    return len(runs(one) & runs(other)) / len(runs(one) | runs(other))


def edited(text, words, seed=0):
    generator, parts = random.Random(seed), text.split(" ")
    for place in generator.sample(range(len(parts)), words):
        parts[place] = generator.choice(WORDS) + "x"
    return " ".join(parts)


def documents_of(*sources, **options):
    """All that are kept. A validation set is given, so that none is cut in two."""
    store = prepare(*sources, val=[str(write("held.txt", page("held")))], **options)
    return store, texts_of(store, store.train)


def test_of_near_copies_the_first_stays_however_the_files_divide_them():
    originals = [page(n, 15) for n in range(150)]
    close = [edited(text, 2, n) for n, text in enumerate(originals[:100])]
    distant = [edited(text, 50, n) for n, text in enumerate(originals[100:])]
    assert min(map(similarity, originals, close)) > 0.89
    assert max(map(similarity, originals[100:], distant)) < 0.25
    texts = [*originals, originals[0], *close, *distant, "Two words", "Other words"]
    store, kept = documents_of(write_tables("many", texts, 9), work=DEDUPE)
    assert kept == [*originals, *distant, "Two words", "Other words"]
    removed = store.summary.removed["near-duplicates"]
    assert (store.summary.duplicates, removed.count) == (1, 100)
    assert removed.bytes == sum(map(len, close))
    in_one, _ = documents_of(write_tables("one", texts, 1), work=DEDUPE | {"workers": 1})
    assert in_one.fingerprint == store.fingerprint
    assert len(documents_of("many")[1]) == len(texts) - 1  # Its store is another.


def test_signatures_are_datatroves_own_though_the_text_comes_in_parts(monkeypatch):
    from datatrove.pipeline.dedup import MinhashConfig, MinhashDedupSignature
    from datatrove.utils.text import TextNormConfig

    from lm.data.workers import minhash

    monkeypatch.setattr(minhash, "_SHINGLES_AT_ONCE", 16)
    text = "Über 3,000 pages — most of them dull.\n" + page(0)
    config = MinhashConfig(norm_config=TextNormConfig(norm_numbers=False))
    theirs, ours = MinhashDedupSignature("unused", config), minhash.MinHash()
    ours.add(text)
    assert ours._bands.tolist() == theirs.get_signature(theirs.get_shingles(text))


def test_texts_that_differ_in_their_numbers_are_no_copies():
    sums = [f"What is {n} and {3 * n + 1}? It is {4 * n + 1}, as {n} goes in." for n in range(300)]
    assert documents_of(write_tables("sums", sums, 2), work=DEDUPE)[1] == sums


def test_a_large_source_is_first_judged_by_its_start_whichever_task_ends_first(monkeypatch):
    from lm.data.workers import build

    def results(*sizes):
        return [size and SimpleNamespace(text_bytes=size) for size in sizes]

    monkeypatch.setattr(build, "TASKS_TO_JUDGE", 2)
    large = build.BYTES_TO_JUDGE
    assert build._to_judge(results(large, None, large)) == []
    assert build._to_judge(results(large, 1, large, None)) == results(large, 1)
    assert build._to_judge(results(1, 2, 3)) == results(1, 2, 3)


def test_a_near_copy_of_a_long_document_goes_too():
    book = page("book", 3000)
    texts = [book, "A preface.\n" + edited(book, 100), page("other", 3000)]
    assert documents_of(write_tables("books", texts, 3), work=DEDUPE)[1] == texts[::2]


def test_a_validation_set_that_was_given_stays_whole_and_its_near_copies_go():
    held = [page("held", 15), edited(page("held", 15), 1), "x = {1}"]
    training = [edited(page("held", 15), 2, seed=1), *map(page, range(5))]
    sources = write_tables("corpus", training, 2), write_tables("held", held, 1)
    store = prepare(sources[0], val=sources[1:], work=DEDUPE | FILTER)
    assert texts_of(store, store.validation) == held
    assert texts_of(store, store.train) == training[1:]


JUNK = {
    "documents of under 50 words": page("short", 2),
    "documents with a curly bracket": page("code") + "\nThe value of it is {x} here.",
    "documents that repeat their lines or paragraphs": page("spam", 1) + "\nBuy this now." * 30,
    "documents that lack the commonest English words": ".\n".join(
        " ".join(WORDS[n : n + 12]) for n in range(0, 120, 12)
    ),
    "documents of over 100,000 words": page("huge", 30_000),
}


def test_the_filter_keeps_what_datatroves_pipeline_keeps_and_counts_each_rule(run_here):
    from datatrove.data import Document
    from datatrove.pipeline import filters

    texts = [*map(page, range(20)), "Home\n" + page("menu") + "\nRead our privacy policy now."]
    texts += JUNK.values()
    pages = (Document(text, str(n)) for n, text in enumerate(texts[:-1]))
    pages = filters.GopherQualityFilter()(filters.GopherRepetitionFilter()(pages))
    pages = filters.C4QualityFilter(filter_no_terminal_punct=False)(pages)
    expected = [each.text for each in filters.FineWebQualityFilter()(pages)]
    assert expected == [*texts[:20], page("menu")]

    store, kept = documents_of(write_tables("web", texts, 4), work=FILTER | {"filter_limit": 1})
    assert kept == expected
    counts = {rule: (each.count, each.bytes) for rule, each in store.summary.removed.items()}
    assert counts.pop("lines of under 3 words or of boilerplate") == (2, 32)
    assert counts == {rule: (1, len(text)) for rule, text in JUNK.items()}

    status, out, err = run_here("inspect", store.folder, "--removed", "--json", "--limit", "all")
    shown = {row["rule"]: row["text"] for row in map(json.loads, out.splitlines())}
    assert status == 0 and all(shown[rule] == text[:1000] for rule, text in JUNK.items())
    assert "Removed documents with a curly bracket (1, with" in err


def test_words_and_sentences_are_datatroves_own_whatever_spacy_remembers(monkeypatch):
    from pydoc_data.topics import topics

    from datatrove.utils.word_tokenizers import load_word_tokenizer

    from lm.data.workers import fineweb

    monkeypatch.setattr(fineweb, "WORDS_REMEMBERED", 2000)
    theirs, ours = load_word_tokenizer("en"), fineweb._RememberingSpacy("en")
    for text in [topics[name][:2000] for name in sorted(topics)]:
        assert ours.word_tokenize(text) == theirs.word_tokenize(text)
        assert ours.sent_tokenize(text) == theirs.sent_tokenize(text)


def test_inspect_names_the_document_that_a_near_duplicate_repeats(run_here):
    texts = [*map(page, range(8)), edited(page(5), 1) + "\x1b[2J"]
    write_tables("corpus", texts, 3)
    [row] = lm.inspect("corpus", removed=True, dedupe=True, tokenizer="bytes")
    places = "corpus/002.jsonl, line 3", "corpus/001.jsonl, line 3"
    assert row == {
        "rule": "near-duplicates",
        "place": places[0],
        "text": texts[-1][:1000],
        "repeats": places[1],
    }
    _, out, _ = run_here("inspect", "corpus", "--dedupe", "--removed", "--tokenizer", "bytes")
    assert "{}, which is like {}".format(*places) in out and "\x1b" not in out


def test_a_filter_that_removes_most_of_any_source_stops_the_command(in_process):
    write_tables("web", [page(n) for n in range(100)], 3)
    write_tables("code", [f"def f{n}():\n    return {{{n}: 1}}\n" for n in range(9)], 1)
    with pytest.raises(UserError, match=r"(?s)removes 100% of .* from code\..*Removed documents"):
        prepare("web", "code", out="store", work=FILTER)
    assert not Path("store/lm-store.json").exists()
    assert next(lm.inspect(["web", "code"], removed=True, filter="fineweb"))["text"][:3] == "def"
    in_process.clear()
    store = prepare("web", "code", out="store", work=FILTER | {"filter_limit": 1})
    assert store.summary.documents == 100
    assert "reading" not in {doing for doing, _ in in_process}
