"""Corpora for the tests of workers and buckets, and what two equal stores have in common."""

import random
from pathlib import Path

from lm.config.data import DataConfig
from lm.data.prepare import prepare_corpus
from lm.data.workers.options import WorkOptions
from lm.network.buckets import Bucket, is_bucket
from tests.helpers import write_rows

_LETTERS = random.Random(0)
WORDS = ["".join(_LETTERS.choices("abcdefghiklmnoprstu", k=3 + n % 5)) for n in range(3000)]


def page(seed, sentences=12):
    """It has the make of English prose, so FineWeb's filters keep it."""
    pick = random.Random(seed).choice
    return "\n".join(
        f"The {pick(WORDS)} {pick(WORDS)} of {pick(WORDS)} {pick(WORDS)} {pick(WORDS)} and "
        f"{pick(WORDS)} {pick(WORDS)} {pick(WORDS)} to {pick(WORDS)} {pick(WORDS)}."
        for _ in range(sentences)
    )


def write_tables(folder, texts, files):
    size = -(-len(texts) // files)
    for n in range(files):
        rows = [{"text": text} for text in texts[n * size : (n + 1) * size]]
        write_rows(f"{folder}/{n:03}.jsonl", rows)
    return folder


def write_corpus(folder="corpus", documents=400, files=6):
    """A tenth of the documents are copies, most of them of one in another file."""
    seeds = random.Random(1).choices(range(5 * documents), k=documents)
    return write_tables(folder, [page(seed, 4) for seed in seeds], files)


def prepare(*sources, out=None, overwrite=False, work=None, **options):
    config = DataConfig(sources=list(map(str, sources)), **{"tokenizer": "bytes"} | options)
    place = Bucket.at(out) if is_bucket(out) else out and Path(out)
    return prepare_corpus(config, place, overwrite=overwrite, work=WorkOptions(**work or {}))


def account(store):
    return store.fingerprint, store.counts, store.summary.model_dump()


def upload(folder, address):
    for path in Path(folder).rglob("*"):
        if path.is_file():
            Bucket.at(address).upload(path, path.relative_to(folder).as_posix())
