"""Workers, cleaning and mirrors. docs/large-corpora.md and docs/buckets.md have the figures.

    python -m bench.scale speed FOLDER_OF_TEXT_FILES     # and likewise memory, kills and copies
    unshare -rn python -m bench.scale mirror

The text is repeated to each size with its words in a new order, in documents of 5,000 bytes.
"""

import json
import os
import random
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import typer

from bench.mirror_kills import mirror
from bench.prepare import documents
from lm.data.store.manifest import open_store

ROWS_IN_A_FILE = 1000
SIMILARITY = 0.9
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command()(mirror)


class Prepared(NamedTuple):
    seconds: float
    peak_megabytes: float  # of any one process
    summary: dict[str, Any]


def text_in(folder: Path) -> str:
    return "".join(path.read_text("utf-8-sig") for path in sorted(folder.glob("*.txt")))


def write_corpus(texts: Iterable[str], folder: Path, rows: int = ROWS_IN_A_FILE) -> Path:
    folder.mkdir()
    remaining = iter(texts)
    for number, some in enumerate(iter(lambda: list(islice(remaining, rows)), [])):
        lines = (json.dumps({"text": text}) + "\n" for text in some)
        (folder / f"{number:05}.jsonl").write_text("".join(lines))
    return folder


def start(corpus: Path, out: Path, options: Sequence[str]) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "lm", "prepare", str(corpus), "--out", str(out), "--json"]
    environment = os.environ | {"LM_CACHE": f"{out}-cache", "PYTHONDONTWRITEBYTECODE": ""}
    with open(f"{out}.json", "wb") as summary, open(f"{out}.log", "ab") as log:
        return subprocess.Popen(
            [*command, "--tokenizer", "gpt2", *options], stdout=summary, stderr=log, env=environment
        )


def descendants(process: int) -> Iterator[int]:
    with suppress(OSError):
        for thread in Path(f"/proc/{process}/task").iterdir():
            for child in map(int, (thread / "children").read_text().split()):
                yield from (child, *descendants(child))


def peak_kilobytes(process: int) -> int:
    with suppress(OSError):
        found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())
        return int(found[1]) if found else 0
    return 0


def prepare(corpus: Path, out: Path, options: Sequence[str]) -> Prepared:
    """Linux keeps each process's high-water mark, which is read ten times a second."""
    began, peak = time.perf_counter(), 0
    process = start(corpus, out, options)
    while process.poll() is None:
        peak = max(peak, *map(peak_kilobytes, (process.pid, *descendants(process.pid))))
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.1)
    seconds = time.perf_counter() - began
    if process.returncode:
        raise SystemExit(Path(f"{out}.log").read_text())
    return Prepared(seconds, peak / 1000, json.loads(Path(f"{out}.json").read_text()))


def prepare_afresh(corpus: Path, options: str) -> Prepared:
    with tempfile.TemporaryDirectory() as scratch:
        return prepare(corpus, Path(scratch, "store"), options.split())


@app.command()
def speed(folder: Path, megabytes: int = 500, rounds: int = 3, cleaning: str = "") -> None:
    """One process, one worker and two, in turn. `cleaning` has options such as --dedupe."""
    ways = [f"--workers {count} {cleaning}" for count in (1, 2)]
    if not cleaning:
        ways.insert(0, "")
    with tempfile.TemporaryDirectory() as scratch:
        texts = documents(text_in(folder).encode(), megabytes, repeated=False)
        corpus = write_corpus(texts, Path(scratch, "text"))
        laps = [[prepare_afresh(corpus, way) for way in ways] for _ in range(rounds)]
    if len({each.summary["fingerprint"] for lap in laps for each in lap}) > 1:
        raise SystemExit("The stores differ.")
    print(f"{laps[0][0].summary['tokens']:,} tokens")
    print("| Options | Seconds | MB/s | Two workers over this (range) | Peak memory, MB |")
    for n, way in enumerate(ways):
        seconds = statistics.median(lap[n].seconds for lap in laps)
        ratios = sorted(lap[n].seconds / lap[-1].seconds for lap in laps)
        print(
            f"| {way.strip() or 'none'} | {seconds:.1f} | {megabytes / seconds:.2f} | "
            f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}) | "
            f"{max(lap[n].peak_megabytes for lap in laps):.0f} |"
        )


@app.command()
def memory(folder: Path, megabytes: int = 50, options: str = "--workers 2") -> None:
    """The peak of any one process, at that size and at ten times that."""
    for size in (megabytes, 10 * megabytes):
        with tempfile.TemporaryDirectory() as scratch:
            texts = documents(text_in(folder).encode(), size, repeated=False)
            done = prepare_afresh(write_corpus(texts, Path(scratch, "text")), options)
        print(f"{size} MB, {options}: {done.peak_megabytes:.0f} MB, in {done.seconds:.0f} s")


@app.command()
def kills(folder: Path, megabytes: int = 50, count: int = 20, seed: int = 0) -> None:
    """Kills the command, its executor or a worker, again and again, until the store is made."""
    generator, options = random.Random(seed), ["--workers", "2", "--dedupe"]
    with tempfile.TemporaryDirectory() as scratch:
        texts = list(documents(text_in(folder).encode(), megabytes, repeated=False))
        texts += [f"{prefix}{text}" for prefix in ("", "Copy: ") for text in texts[::20]]
        generator.shuffle(texts)
        corpus, out = write_corpus(texts, Path(scratch, "text"), 200), Path(scratch, "killed")
        alone = prepare_afresh(corpus, "--workers 1 --dedupe").summary
        victims: Counter[tuple[str, str]] = Counter()
        while victims.total() < count:
            _kill_until_done(corpus, out, options, generator, victims, count)
            if prepare(corpus, out, options).summary != alone:
                raise SystemExit("The stores differ.")
            shutil.rmtree(out)
    print(f"{count} kills gave the same fingerprint and summary: {dict(victims)}")


def _kill_until_done(
    corpus: Path,
    out: Path,
    options: Sequence[str],
    generator: random.Random,
    victims: Counter[tuple[str, str]],
    count: int,
) -> None:
    """Each kill waits for two more tasks to finish. `victims` counts them, by whom and by stage."""

    def finished() -> int:
        return len(list(out.glob("*/*/*/done/*.json")))

    process, wanted = start(corpus, out, options), 0
    while process.poll() is None and victims.total() < count:
        time.sleep(0.002)
        busy, executor = _busy(out, process), next(descendants(process.pid), None)
        if not (busy and executor and finished() >= wanted):
            continue
        victim = ("worker", "command", "worker", "executor")[victims.total() % 4]
        chosen = {"worker": generator.choice(busy), "command": process.pid, "executor": executor}
        os.kill(chosen[victim], signal.SIGKILL)
        victims[victim, "later" if any(out.glob("*/*/matched-*")) else "reading"] += 1
        if victim == "command":
            process.wait()
            process = start(corpus, out, options)
        wanted = finished() + 2
    process.wait()


def _busy(out: Path, command: subprocess.Popen[bytes]) -> list[int]:
    """The command's workers that have a task."""
    reporting = set()
    for report in out.glob("*/*/reports/*/[0-9]*"):
        with suppress(OSError):
            reporting.add(json.loads(report.read_text())["process"])
    return sorted(reporting.intersection(descendants(command.pid)))


def runs_of_five(words: Sequence[str]) -> set[tuple[str, ...]]:
    return {tuple(words[n : n + 5]) for n in range(len(words) - 4)}


def near_copy(text: str, generator: random.Random) -> tuple[str, float]:
    """With words replaced for as long as that brings its similarity nearer to the one wanted."""
    pieces = re.split(r"([^\W_]+)", text)  # The words are at the odd places.
    original = runs_of_five([word.lower() for word in pieces[1::2]])
    best = text, 1.0
    while True:
        pieces[generator.randrange(1, len(pieces), 2)] = "".join(generator.choices("qxzjv", k=6))
        own = runs_of_five([word.lower() for word in pieces[1::2]])
        similarity = len(own & original) / len(own | original)
        if abs(similarity - SIMILARITY) > abs(best[1] - SIMILARITY):
            return best
        best = "".join(pieces), similarity


@app.command()
def copies(folder: Path, letters: int = 2000, seed: int = 0) -> None:
    """The text as it is, cut into documents, and a near-copy of each."""
    text, generator = text_in(folder), random.Random(seed)
    cuts = range(0, len(text) - letters, letters)
    originals = [text[start : start + letters] for start in cuts]
    planted, similarities = zip(*(near_copy(each, generator) for each in originals), strict=True)
    with tempfile.TemporaryDirectory() as scratch:
        left = {}
        for name, texts in {"distinct": originals, "both": [*originals, *planted]}.items():
            corpus, out = write_corpus(texts, Path(scratch, f"{name}-text")), Path(scratch, name)
            prepare(corpus, out, ["--workers", "2", "--dedupe"])
            left[name] = open_store(out).summary.documents
            shutil.rmtree(out)
    count, lost = len(originals), len(originals) - left["distinct"]
    caught = count - (left["both"] - left["distinct"])
    print(f"Distinct documents removed: {lost:,} of {count:,}.")
    print(
        f"Near-copies removed: {caught:,} of {count:,}, at a similarity of "
        f"{statistics.mean(similarities):.3f} ({min(similarities):.3f} to {max(similarities):.3f})."
    )


if __name__ == "__main__":
    app()
