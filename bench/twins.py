"""How well near-duplicates are kept from both sides of a split, and how often lm sees false ones.

    python -m bench.twins DATA

DATA has corpora/tinystories.txt, corpora/novels/*.txt and supervised/dolly/train.jsonl.
"""

import json
import logging
import random
import re
import sysconfig
import tempfile
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import typer

from lm.config.data import DataConfig
from lm.data.leaks import ranges
from lm.data.leaks.overlap import SharedText
from lm.data.leaks.stream import TokenStream
from lm.data.prepare import prepare_corpus
from lm.data.store.manifest import Store
from lm.data.store.tokens import Tokens
from lm.errors import log

FOLDS = 10
PHRASE_WORDS = 5  # for judging whether a document was rightly taken for a twin
GIVEN = 500  # stories in the validation set that is given


def edited(text: str, share: float, generator: random.Random) -> str:
    others = ["blue", "quietly", "window", "seven", "market", ""]
    return re.sub(
        r"\w+", lambda w: generator.choice(others) if generator.random() < share else w[0], text
    )


def reordered(text: str, _: random.Random) -> str:
    paragraphs = text.split("\n")
    return "\n".join([*paragraphs[1:], paragraphs[0]]) + " "


FORMS: dict[str, Callable[[str, random.Random], str]] = {
    "Other spacing": lambda text, _: text.replace(" ", "  ").replace("\n", "\n\n") + " \n",
    "Capitals": lambda text, _: text.upper(),
    "Curly quotation marks": lambda text, _: "“" + text.replace("'", "’").replace('"', "”"),
    "Wrapped at 40 columns": lambda text, _: textwrap.fill(text, 40),
    "Quoted in a reply": lambda text, _: textwrap.indent(textwrap.fill(text, 60), "> "),
    "A date line": lambda text, generator: f"Monday {generator.randint(1, 28)} March 2024\n{text}",
    "A header and a footer": lambda text, generator: (
        f"From: the editor\nSubject: draft {generator.randint(1, 999)}\n\n"
        f"{text}\n\nAll rights reserved."
    ),
    "One word in twenty changed": lambda text, generator: edited(text, 0.05, generator) + " ",
    "The last quarter cut": lambda text, _: text[: len(text) * 3 // 4],
    "A paragraph moved": reordered,
}


def prepared(folder: Path, texts: Sequence[str], given: Sequence[str] = ()) -> Store:
    for name, rows in (("texts", texts), ("given", given)):
        lines = "".join(json.dumps({"text": text}) + "\n" for text in rows)
        (folder / f"{name}.jsonl").write_text(lines, "utf-8")
    val = (str(folder / "given.jsonl"),) if given else ()
    config = DataConfig(sources=(str(folder / "texts.jsonl"),), val=val, tokenizer="gpt2")
    return prepare_corpus(config, folder / "store", overwrite=True)


def documents(store: Store, tokens: Tokens) -> list[str]:
    ids = tokens.read(0, len(tokens))
    parts = np.split(ids, np.flatnonzero(ids == store.tokenizer.end_of_text))
    return [store.tokenizer.decode(part[1:].tolist()) for part in parts if len(part) > 1]


def phrases(text: str, length: int) -> list[tuple[str, ...]]:
    words = re.findall(r"[a-z0-9]+", text.lower())
    return list(zip(*(words[n:] for n in range(length)), strict=False))


def count_leaks(store: Store) -> tuple[int, int]:
    """How many documents are held out, and how many of those have leaked.

    A document has leaked if one training text has most of its three-word phrases.
    """
    holders = defaultdict(list)
    for n, text in enumerate(documents(store, store.train)):
        for phrase in set(phrases(text, 3)):
            holders[phrase].append(n)
    held = [set(phrases(text, 3)) for text in documents(store, store.validation)]
    shared = [Counter(n for phrase in each for n in holders[phrase]) for each in held]
    leaks = 0
    for own, counts in zip(held, shared, strict=True):
        if max(counts.values(), default=0) > len(own) / 2:
            leaks += 1
    return len(held), leaks


def planted(folder: Path, stories: list[str]) -> Iterator[str]:
    yield "| The twin has | Half have a twin | All have one | With --val |\n|---|---|---|---|"
    for name, form in FORMS.items():
        generator = random.Random(0)
        twins = [form(story, generator) for story in stories]
        corpora = [
            (stories + twins[::2], []),
            (stories + twins, []),
            (twins + stories[GIVEN:], stories[:GIVEN]),
        ]
        counts = [count_leaks(prepared(folder, *corpus)) for corpus in corpora]
        yield f"| {name} | " + " | ".join(f"{leaks} of {held}" for held, leaks in counts) + " |"


def taken_for_twins(folder: Path, name: str, texts: Sequence[str]) -> Iterator[str]:
    """Holds out each tenth in turn, and lists the documents that lm takes for mostly seen."""
    store = prepared(folder, texts, ["The whole corpus is wanted on one side."])
    whole = TokenStream(store.train, store.tokenizer)
    found = []
    for fold in range(FOLDS):
        chosen = whole.texts[fold::FOLDS]
        held = whole.made_of(whole.parts(chosen))
        rest = whole.made_of(whole.parts(ranges.complement(ranges.union(chosen), len(whole))))
        [seen] = SharedText([held], [rest]).seen()
        twins = [
            store.tokenizer.decode(held.tokens.read(start + 1, stop).tolist())
            for start, stop in held.texts.tolist()
            if ranges.size(ranges.between(seen, start, stop)) > (stop - start) / 2
        ]
        if twins:
            known = {
                phrase
                for text in documents(store, rest.tokens)
                for phrase in phrases(text, PHRASE_WORDS)
            }
            found += [(share_in(text, known), text) for text in twins]
    doubtful = sum(share <= 0.5 for share, _ in found)
    yield (
        f"\n{name}: {len(found)} of {len(whole.texts):,} documents are taken for twins, and "
        f"{doubtful} of those have no more than half of their words in shared phrases of five."
    )
    yield from (f"    {share:.0%} {text[:120]!r}" for share, text in sorted(found))


def share_in(text: str, known: set[tuple[str, ...]]) -> float:
    """The share of a text's words that lie in one of the known phrases."""
    own = phrases(text, PHRASE_WORDS)
    covered = {
        n + k for n, phrase in enumerate(own) if phrase in known for k in range(PHRASE_WORDS)
    }
    return len(covered) / (len(own) + PHRASE_WORDS - 1)


def main(data: Path) -> None:
    log.setLevel(logging.ERROR)
    stories = (data / "corpora/tinystories.txt").read_text("utf-8").split("<|endoftext|>")
    stories = [story.strip() for story in stories if story.strip()]
    rows = map(json.loads, (data / "supervised/dolly/train.jsonl").read_bytes().splitlines())
    library = Path(sysconfig.get_path("stdlib"))
    modules = [
        path
        for path in sorted(library.rglob("*.py"))
        if {"site-packages", "test"}.isdisjoint(path.relative_to(library).parts)
    ]
    corpora = {
        "Novels": [path.read_text("utf-8-sig") for path in sorted(data.glob("corpora/novels/*"))],
        "TinyStories": stories,
        "Dolly": ["\n".join([r["instruction"], r["context"], r["response"]]) for r in rows],
        "Python's library": [path.read_text("utf-8", "replace") for path in modules],
    }
    with tempfile.TemporaryDirectory() as scratch:
        for line in planted(Path(scratch), stories):
            print(line, flush=True)
        for name, texts in corpora.items():
            for line in taken_for_twins(Path(scratch), name, texts):
                print(line, flush=True)


if __name__ == "__main__":
    typer.run(main)
