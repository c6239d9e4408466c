"""Tokens that other tools wrote, read where they lie: nanoGPT's, llm.c's and NumPy's."""

import os
import pickletools
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from jaxtyping import UInt16

from lm.data.store.tokens import Span
from lm.errors import UserError
from lm.ingest.readers.compression import read_start
from lm.ingest.readers.rows import Listener
from lm.tokenizer.base import Tokenizer

_SUFFIXES = (".bin", ".npy")
LLMC_HEADER_BYTES = 1024
_LLMC_MAGIC = 20240520
_LLMC_LLAMA_MAGIC = 20240801
_IDS_TO_JUDGE = 4096
_FEWEST_TO_JUDGE = 64
_LARGEST_UPPER_HALF = 3  # in a vocabulary of up to 262,144


def has_token_suffix(path: Path) -> bool:
    return is_named_as_tokens(path.name) and path.is_file()


def is_named_as_tokens(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in _SUFFIXES


def is_validation(path: Path) -> bool:
    return _is_named(path, "val|valid|validation")


def is_training(path: Path) -> bool:
    return _is_named(path, "train")


def holds_characters(path: Path) -> bool:
    """nanoGPT saves a table beside its character ids. It is a pickle, so it is only looked at."""
    table = path.with_name("meta.pkl")
    return table.is_file() and bool(re.search(b"itos|stoi", read_start(table, 1024)))


def check_character_ids(paths: Iterable[Path], tokenizer: Tokenizer | None) -> None:
    """Refuses nanoGPT's character ids, unless the tokenizer gives them the same characters."""
    for path in filter(holds_characters, paths):
        characters = _characters_in(path.with_name("meta.pkl"))
        is_theirs = (
            tokenizer is not None
            and 0 < len(characters) <= tokenizer.vocab_size
            and all(tokenizer.piece(n) == each for n, each in enumerate(characters))
        )
        if not is_theirs:
            raise UserError(
                f"{path} holds nanoGPT's character ids, as its meta.pkl shows, and this tokenizer "
                "would read them as nonsense. Give the text that they were made from instead."
            )


def _characters_in(table: Path) -> list[bytes]:
    """In the order of their ids. The pickle's instructions are listed, and never run."""
    try:
        values = [value for _, value, _ in pickletools.genops(table.read_bytes())]
    except ValueError:
        return []
    characters = dict.fromkeys(v for v in values if isinstance(v, str) and len(v) == 1)
    return [character.encode("utf-8", "surrogatepass") for character in characters]


def without_tests(paths: list[Path], listener: Listener) -> list[Path]:
    for path in paths:
        if _is_named(path, "test"):
            listener.skipped("test tokens", str(path))
    return [path for path in paths if not _is_named(path, "test")]


def in_folder(folder: Path, listener: Listener) -> list[Path]:
    """The folder's token files, if they are what it is for; a stray .bin among notes is not."""
    names = [name for name in os.listdir(folder) if not name.startswith(".")]
    if not any(name.lower().endswith(_SUFFIXES) for name in names):
        return []
    entries = [folder / name for name in sorted(names)]
    tokens = [path for path in entries if has_token_suffix(path)]
    arrays = [path for path in tokens if path.suffix.lower() == ".npy"]
    has_known_files = any(p.name == "train.bin" or _header(p)[:1] == [_LLMC_MAGIC] for p in tokens)
    is_mostly_arrays = 2 * len(arrays) > len(entries)
    if not (has_known_files or is_mostly_arrays or tokens == entries):
        return []
    for path in sorted(set(entries) - set(tokens)):
        listener.skipped("other files beside the tokens", str(path))
    return tokens


def span_of(path: Path) -> Span:
    path = path.absolute()
    size = path.stat().st_size
    if path.suffix.lower() == ".npy":
        return _numpy_span(path)
    header = _header(path)
    if header[:1] in ([_LLMC_MAGIC], [_LLMC_LLAMA_MAGIC]) and len(header) == 3:
        magic, version, count = header
        if (magic, version) != (_LLMC_MAGIC, 1):
            raise UserError(f"{path} is an llm.c shard of version {version}; lm reads version 1.")
        if size != LLMC_HEADER_BYTES + 2 * count:
            raise UserError(
                f"{path} is damaged: its header says {count:,} tokens, in {size:,} bytes."
            )
        return Span(path, "<u2", LLMC_HEADER_BYTES, count)
    if size % 2:
        raise UserError(f"{path} has an odd number of bytes, so it does not hold uint16 tokens.")
    span = Span(path, "<u2", 0, size // 2)
    if _look_32_bits_wide(np.fromfile(path, "<u2", min(span.count, _IDS_TO_JUDGE))):
        raise UserError(
            f"{path} seems to hold 32-bit ids, and a bare .bin is uint16. Save it as .npy."
        )
    return span


def _look_32_bits_wide(ids: UInt16[np.ndarray, " ids"]) -> bool:
    """Read as 16 bits, every second value would be an id's upper half, which is tiny."""
    lower, upper = ids[::2], ids[1::2]
    return bool(len(ids) > _FEWEST_TO_JUDGE and upper.max() <= _LARGEST_UPPER_HALF < lower.max())


def _numpy_span(path: Path) -> Span:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise UserError(f"{path} is not a plain NumPy array ({error}).") from None
    if (
        not isinstance(array, np.memmap)
        or array.dtype.kind not in "iu"
        or not array.flags.c_contiguous
    ):
        raise UserError(f"{path} should hold integer token ids, in row order.")
    return Span(path, array.dtype.str, array.offset, array.size)


def _header(path: Path) -> list[int]:
    with path.open("rb") as file:
        start = file.read(12)
    return list(map(int, np.frombuffer(start, "<i4", len(start) // 4)))


def _is_named(path: Path, words: str) -> bool:
    """By a word of its name, or by its folder if its name says nothing of a split."""
    said = re.findall(r"(?<![a-z])(train|val|valid|validation|test)(?![a-z])", path.stem.lower())
    return bool(re.fullmatch(words, said[-1] if said else path.parent.name.lower()))
