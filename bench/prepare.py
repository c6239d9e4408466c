"""`lm prepare` beside tiktoken's or `tokenizers`' own threaded encoding, with its peak memory.

    python -m bench.prepare FOLDER_OF_TEXT_FILES [--tokenizer MODEL --peer tokenizers]

The text is repeated to each size, with its words in a new order each time, so that it has no
near-duplicates. With --repeated the words keep their order, so all of the text is duplicated.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence, Sized
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Literal

import tokenizers
import typer

from lm.tokenizer.bpe import BpeTokenizer
from lm.tokenizer.build import named_tokenizer

DOCUMENT_BYTES = 5000  # so 500 MB is 100,000 files
DOCUMENTS_AT_ONCE = 4000  # that the peer encodes in one call
DOCUMENTS_JOINED = 20  # into each of the peer's texts, where lm reads one large file


def documents(text: bytes, megabytes: int, repeated: bool) -> Iterator[str]:
    """Each document starts with its own number, so that none is an exact duplicate."""
    words = text.split(b" ")
    generator = random.Random(0)
    start = 0
    for n in range(megabytes * 10**6 // DOCUMENT_BYTES):
        if start >= len(text) - DOCUMENT_BYTES:
            start -= len(text) - DOCUMENT_BYTES
            if not repeated:
                generator.shuffle(words)
                text = b" ".join(words)
        number = f"{n:07} "
        yield number + text[start : start + DOCUMENT_BYTES - len(number)].decode("utf-8", "ignore")
        start += DOCUMENT_BYTES


def lay_out(texts: Iterator[str], folder: Path, many: bool) -> Path:
    folder.mkdir()
    for n, text in enumerate(texts):
        with (folder / f"{n if many else 0:07}.txt").open("ab") as file:
            file.write(text.encode())
    return folder


def batch_encoder(tokenizer: str, peer: str) -> Callable[[list[str]], Sequence[Sized]]:
    ours = named_tokenizer(tokenizer)
    if peer == "tokenizers":
        backend = tokenizers.Tokenizer.from_str(json.dumps(ours.huggingface_record()))
        backend.no_padding()
        backend.no_truncation()
        return partial(backend.encode_batch_fast, add_special_tokens=False)
    if not isinstance(ours, BpeTokenizer):
        raise SystemExit("For an imported tokenizer, add --peer tokenizers.")
    return partial(ours._encoding.encode_ordinary_batch, num_threads=os.cpu_count() or 1)


def time_peer(
    texts: Iterator[str], encode: Callable[[list[str]], Sequence[Sized]], joined: int
) -> tuple[float, int]:
    """The seconds and tokens of encoding text in memory, with `joined` documents in each item."""
    seconds, tokens = 0.0, 0
    while batch := list(islice(texts, DOCUMENTS_AT_ONCE)):
        items = ["".join(batch[n : n + joined]) for n in range(0, len(batch), joined)]
        started = time.perf_counter()
        encoded = encode(items)
        seconds += time.perf_counter() - started
        tokens += sum(map(len, encoded))
    return seconds, tokens


def time_prepare(source: Path, tokenizer: str) -> tuple[float, int, float]:
    """The seconds, tokens and peak megabytes of a whole `lm prepare`, with empty caches."""
    with tempfile.TemporaryDirectory() as scratch:
        command = ["prepare", str(source), "--out", f"{scratch}/store", "--tokenizer", tokenizer]
        started = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-c", _MEASURED, *command, "--json"],
            env=os.environ | {"LM_CACHE": scratch, "PYTHONDONTWRITEBYTECODE": ""},  # as installed
            capture_output=True,
            check=True,
        )
        seconds = time.perf_counter() - started
    summary = json.loads(done.stdout)
    # The peer does not put end-of-text, or the tokenizer's prefix, before each document.
    separators = summary["documents"] * (1 + len(named_tokenizer(tokenizer).prefix))
    peak_kilobytes = int(done.stderr.split()[-2])  # The last line is "VmHWM: N kB".
    return seconds, summary["tokens"] - separators, peak_kilobytes / 1000


# Linux's own high-water mark. A child's ru_maxrss would start at this larger process's.
_MEASURED = """
import atexit, sys, lm.cli
peak = lambda: next(line for line in open("/proc/self/status") if "VmHWM" in line)
atexit.register(lambda: print(peak(), file=sys.stderr))
lm.cli.main()
"""


def main(
    folder: Path,
    megabytes: Annotated[list[int] | None, typer.Option(help="Sizes: 50 and 500.")] = None,
    rounds: int = 3,
    tokenizer: str = "gpt2",
    peer: Literal["tiktoken", "tokenizers"] = "tiktoken",
    repeated: bool = False,
) -> None:
    text = "".join(path.read_text("utf-8-sig") for path in sorted(folder.glob("*.txt"))).encode()
    encode = batch_encoder(tokenizer, peer)
    print(f"| Input | lm prepare, MB/s | {peer}, MB/s | Ratio (range) | Peak memory, MB |")
    print("|---|---|---|---|---|")
    for size in megabytes or [50, 500]:
        for many in (False, True):
            ours, theirs, peaks = [], [], []
            with tempfile.TemporaryDirectory() as scratch:
                source = lay_out(documents(text, size, repeated), Path(scratch) / "text", many)
                for _ in range(rounds):
                    seconds, tokens, peak = time_prepare(source, tokenizer)
                    ours.append(size / seconds)
                    peaks.append(peak)
                    joined = 1 if many else DOCUMENTS_JOINED
                    seconds, expected = time_peer(documents(text, size, repeated), encode, joined)
                    theirs.append(size / seconds)
                    # One file's words are cut in other places, and a moved passage gains a token.
                    tolerance = 0 if many and not repeated else 1e-3 * expected
                    if abs(tokens - expected) > tolerance:
                        raise SystemExit(f"lm made {tokens:,} tokens, and {peer} {expected:,}.")
            ratios = sorted(a / b for a, b in zip(ours, theirs, strict=True))
            files = f"{size * 10**6 // DOCUMENT_BYTES:,} files" if many else "one file"
            print(
                f"| {size} MB, {files} | {statistics.median(ours):.1f} | "
                f"{statistics.median(theirs):.1f} | {statistics.median(ratios):.2f} "
                f"({ratios[0]:.2f} to {ratios[-1]:.2f}) | {max(peaks):.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    typer.run(main)
