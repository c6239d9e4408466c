"""A token store: shards of ids, their tokenizer, and a manifest that is written last."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, model_validator

from lm.data.store.checksums import remembered, sha256
from lm.data.store.summary import Summary
from lm.data.store.tokens import Span, Tokens, fingerprint
from lm.errors import UserError, log, some
from lm.files import digest, write_json
from lm.records import NewerFormat, Record, read_record
from lm.tokenizer.base import Tokenizer
from lm.tokenizer.bpe import load_tokenizer

FORMAT_VERSION = 1
MANIFEST = "lm-store.json"
WORK_FILE = "lm-unfinished.sqlite"
ALWAYS_VERIFIED_BYTES = 256 << 20  # A larger store is hashed again only where its files changed.


class DamagedStore(UserError):
    """A store whose files are not what its manifest describes."""


class _File(Record):
    bytes: NonNegativeInt
    modified: int
    sha256: str


class _Span(Record):
    file: str
    dtype: Annotated[str, Field(pattern=r"^[<>|][iu][1248]$")]
    offset: NonNegativeInt
    tokens: NonNegativeInt


class _Manifest(Record):
    key: str
    fingerprint: str
    tokenizer: str
    sources: tuple[str, ...] = ()
    summary: Summary
    files: dict[str, _File]
    train: list[_Span]
    validation: list[_Span]

    @model_validator(mode="after")
    def _check_spans(self) -> Self:
        for key, spans in (("train", self.train), ("validation", self.validation)):
            for n, span in enumerate(spans):
                end = span.offset + span.tokens * int(span.dtype[-1])
                if span.tokens and end > getattr(self.files.get(span.file), "bytes", 0):
                    raise ValueError(f"{key}.{n} lies beyond what files has of {span.file}")
        return self


@dataclass(frozen=True)
class Store:
    folder: Path
    key: str  # a hash of the content and options that it was made from
    tokenizer: Tokenizer
    train: Tokens
    validation: Tokens
    fingerprint: str
    summary: Summary
    sources: Sequence[str] = ()  # as they were named when it was made
    is_truncated: bool = False

    def up_to(self, count: int | None) -> "Store":
        """With no more training tokens than that. None is read, so their fingerprint is derived."""
        if count is None or count >= len(self.train):
            return self
        return replace(
            self,
            train=Tokens(self.train.between(0, count), self.train.vocab_size),
            fingerprint=digest([self.fingerprint, count]),
            summary=self.summary.model_copy(update={"reached_max_tokens": True}),
            is_truncated=True,
        )

    def is_known_as(self, recorded: str | None) -> bool:
        """Older runs know a truncated store by the hash of its ids."""
        if recorded == self.fingerprint or not self.is_truncated:
            return recorded == self.fingerprint
        log.info("Reading the store once, to compare it with the run's corpus.")
        return recorded == fingerprint(self.train, self.validation)

    def describe(self) -> list[str]:
        summary = self.summary
        headline = (
            f"Corpus: {some(summary.files, 'file')}, {some(summary.documents, 'document')}, "
            f"{some(summary.duplicates, 'duplicate')} removed; {len(self.train):,} tokens for "
            f"training and {len(self.validation):,} for validation; a vocabulary of "
            f"{self.tokenizer.vocab_size:,}."
        )
        return [headline, *summary.notes(), f"Its tokens are in {self.folder}."]


def is_store(folder: Path) -> bool:
    return (folder / MANIFEST).exists() or (folder / WORK_FILE).exists()


def write_store(store: Store) -> None:
    def name(path: Path) -> str:
        """A store's own shards are named relative to it, so that it can be moved."""
        return path.name if path.parent == store.folder else str(path)

    def entries(tokens: Tokens) -> list[dict[str, Any]]:
        return [
            {"file": name(s.path), "dtype": s.dtype, "offset": s.offset, "tokens": s.count}
            for s in tokens.spans
        ]

    def described(path: Path) -> dict[str, Any]:
        stat = path.stat()
        return {"bytes": stat.st_size, "modified": stat.st_mtime_ns, "sha256": sha256(path)}

    paths = sorted({span.path for span in (*store.train.spans, *store.validation.spans)})
    manifest = {
        "format_version": FORMAT_VERSION,
        "key": store.key,
        "fingerprint": store.fingerprint,
        "tokenizer": store.tokenizer.fingerprint,
        "sources": list(store.sources),
        "summary": store.summary.model_dump(),
        "files": {name(path): described(path) for path in paths},
        "train": entries(store.train),
        "validation": entries(store.validation),
    }
    store.tokenizer.save(store.folder)
    write_json(store.folder / MANIFEST, manifest)


def open_store(folder: Path, *, under_lock: bool = False, verify: bool = True) -> Store:
    """Only its builder may open a store that is being replaced: to others, it is stale."""
    folder = folder.absolute()
    again = "Run the same `lm prepare` command again."
    if not (folder / MANIFEST).exists() or ((folder / WORK_FILE).exists() and not under_lock):
        raise DamagedStore(f"The token store {folder} is unfinished. {again}")

    def tokens(entries: list[_Span]) -> Tokens:
        spans = [Span(folder / e.file, e.dtype, e.offset, e.tokens) for e in entries]
        return Tokens(spans, tokenizer.vocab_size)

    try:
        found = read_record(folder / MANIFEST, _Manifest, FORMAT_VERSION)
        tokenizer = load_tokenizer(folder)
        if tokenizer.fingerprint != found.tokenizer:
            raise UserError(f"its tokenizer is not the one that {MANIFEST} names.")
        if verify:
            _verify(folder, found.files)
    except NewerFormat:
        raise
    except UserError as error:
        raise DamagedStore(f"The token store {folder} is damaged: {error} {again}") from None
    splits = tokens(found.train), tokens(found.validation)
    return Store(
        folder, found.key, tokenizer, *splits, found.fingerprint, found.summary, found.sources
    )


def _verify(folder: Path, files: dict[str, _File]) -> None:
    is_small = sum(file.bytes for file in files.values()) <= ALWAYS_VERIFIED_BYTES
    for name, file in files.items():
        path = folder / name
        if not path.is_file():
            raise UserError(f"{path} is missing.")
        stat = path.stat()
        if stat.st_size != file.bytes:
            raise UserError(f"{path} has {stat.st_size:,} bytes, not {file.bytes:,}.")
        if is_small or stat.st_mtime_ns != file.modified:
            found = (
                sha256(path) if is_small else remembered([path], "sha256", partial(_rehash, path))
            )
            if found != file.sha256:
                raise UserError(f"{path} does not match its checksum.")


def _rehash(path: Path) -> str:
    log.info("Checking %s, which has been copied or touched since the store was made.", path)
    return sha256(path)
