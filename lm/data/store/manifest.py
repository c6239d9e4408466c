"""A token store: shards of ids, their tokenizer, and a manifest that is written last."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from lm import upgrades
from lm.config.addresses import SourceName
from lm.data.store.tokens import MARK_KINDS, Span, Tokens, fingerprint
from lm.errors import UserError, log, some
from lm.files import digest, write_json
from lm.ingest.checksums import remembered, sha256
from lm.ingest.readers.templates import Template
from lm.ingest.summary import Summary
from lm.records import NewerFormat, Record, read_record
from lm.runtime.progress import Activity
from lm.tokenizer.base import Tokenizer
from lm.tokenizer.stored import load_tokenizer

FORMAT_VERSION = 4
# The rules by which text is read and split. Raise it when the same input would give other tokens.
READER = 3
MANIFEST = "lm-store.json"
WORK_FILE = "lm-unfinished.sqlite"
SOURCES_SHOWN = 20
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


class SourceCounts(Record):
    name: SourceName
    train_tokens: NonNegativeInt
    validation_tokens: NonNegativeInt
    is_held_out: bool = False  # It was given with --val.
    is_given: bool = False  # The user chose its validation set, in that way or another.


class Marks(NamedTuple):
    """Of examples: one for each token of the two splits."""

    train: Tokens
    validation: Tokens


class SourceTokens(NamedTuple):
    name: str
    train: Tokens
    validation: Tokens
    is_held_out: bool = False
    marks: Marks | None = None
    is_given: bool = False

    def without_training(self) -> "SourceTokens":
        marks = self.marks and self.marks._replace(train=self.marks.train.part(0, 0))
        return self._replace(train=self.train.part(0, 0), marks=marks)

    def counts(self) -> SourceCounts:
        sizes = {"train_tokens": len(self.train), "validation_tokens": len(self.validation)}
        return SourceCounts(
            name=self.name, is_held_out=self.is_held_out, is_given=self.is_given, **sizes
        )


class _Manifest(Record):
    key: str
    fingerprint: str
    tokenizer: str
    reader: PositiveInt
    sources: tuple[SourceName, ...]
    by_source: tuple[SourceCounts, ...]
    summary: Summary
    files: dict[str, _File]
    train: list[_Span]
    validation: list[_Span]
    template: Template | None
    train_marks: list[_Span]
    validation_marks: list[_Span]

    @model_validator(mode="after")
    def _check_spans(self) -> Self:
        for key in ("train", "validation"):
            spans, marks = getattr(self, key), getattr(self, f"{key}_marks")
            if self.template and sum(s.tokens for s in spans) != sum(s.tokens for s in marks):
                raise ValueError(f"{key}_marks does not have one for each token")
            for n, span in (*enumerate(spans), *enumerate(marks)):
                end = span.offset + span.tokens * int(span.dtype[-1])
                if span.tokens and end > getattr(self.files.get(span.file), "bytes", 0):
                    raise ValueError(f"{key}.{n} lies beyond what files has of {span.file}")
            counted = sum(getattr(source, f"{key}_tokens") for source in self.by_source)
            if counted != sum(span.tokens for span in spans):
                raise ValueError(f"by_source does not add up to the tokens in {key}")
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
    counts: Sequence[SourceCounts] = ()  # Each split holds its sources one after another.
    is_truncated: bool = False
    template: Template | None = None  # This and the marks are for a store of examples.
    marks: Marks | None = None
    reader: int = READER  # that made it

    @property
    def labels(self) -> tuple[str, ...]:
        return self.template.labels if self.template else ()

    def by_source(self) -> list[SourceTokens]:
        sources, train, held = [], (0, 0), (0, 0)
        for name, source in zip(_distinct([c.name for c in self.counts]), self.counts, strict=True):
            train = train[1], train[1] + source.train_tokens
            held = held[1], held[1] + source.validation_tokens
            sides = self.train.part(*train), self.validation.part(*held)
            marks = self.marks and Marks(self.marks[0].part(*train), self.marks[1].part(*held))
            is_given = source.is_held_out or source.is_given
            sources.append(SourceTokens(name, *sides, source.is_held_out, marks, is_given))
        return sources

    def renamed(self, names: Sequence[str]) -> "Store":
        """With other names for its sources, if there is one for each."""
        if len(names) != len(self.counts):
            return self
        pairs = zip(self.counts, names, strict=True)
        return replace(self, counts=[c.model_copy(update={"name": name}) for c, name in pairs])

    def up_to(self, count: int | None) -> "Store":
        """With no more training tokens than that. None is read, so their fingerprint is derived."""
        if count is None or count >= len(self.train):
            return self
        if self.marks:
            raise UserError(f"--max-tokens cannot cut {self.folder}, a store of examples.")
        return replace(
            self,
            train=self.train.part(0, count),
            fingerprint=digest([self.fingerprint, count]),
            summary=self.summary.model_copy(update={"reached_max_tokens": True}),
            is_truncated=True,
        )

    def is_known_as(self, recorded: str | None) -> bool:
        """A truncated store is also known by the hash of its ids, as a copy of them would be."""
        if recorded == self.fingerprint or not self.is_truncated:
            return recorded == self.fingerprint
        log.info("Reading the store once, to compare it with the run's corpus.")
        return recorded == fingerprint(self.train, self.validation)

    def describe(self) -> list[str]:
        summary = self.summary
        removed = f"{some(summary.duplicates, 'duplicate')} removed"
        read = f"{some(summary.documents, 'document')}, {removed}"
        read = some(summary.documents, "example") if self.marks else read
        headline = (
            f"Corpus: {some(summary.files, 'file')}, {read}; {len(self.train):,} tokens for "
            f"training and {len(self.validation):,} for validation; a vocabulary of "
            f"{self.tokenizer.vocab_size:,}."
        )
        sources = self.by_source()
        each = [
            f"  {name}: {len(train):,} for training and {len(validation):,} for validation"
            for name, train, validation, *_ in sources[:SOURCES_SHOWN]
        ]
        each += [f"  and {len(sources) - SOURCES_SHOWN:,} more"] * (len(sources) > SOURCES_SHOWN)
        lines = [headline, *each * (len(sources) > 1), *summary.notes()]
        if empty := [s.name for s in sources if not (s.train or s.is_held_out)]:
            lines.append(f"Warning: no training tokens came from {', '.join(empty):.300}.")
        if len(sources) > SOURCES_SHOWN and len(self.validation) > len(self.train) / 20:
            lines.append(
                f"Warning: each of these {len(sources):,} sources is split by itself. To make them "
                "one, name their folder, or put quotation marks around the glob."
            )
        return [*lines, f"Its tokens are in {self.folder}."]


def _distinct(names: Sequence[str]) -> list[str]:
    """They name curves in the metrics."""
    seen: Counter[str] = Counter()
    distinct = []
    for name in names:
        seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return distinct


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
        stat, checksum = path.stat(), sha256(path, activity.advance)
        return {"bytes": stat.st_size, "modified": stat.st_mtime_ns, "sha256": checksum}

    sides = store.train, store.validation, *(store.marks or ())
    paths = sorted({span.path for tokens in sides for span in tokens.spans})
    with Activity("writing checksums", sum(path.stat().st_size for path in paths)) as activity:
        files = {name(path): described(path) for path in paths}
    manifest = {
        "format_version": FORMAT_VERSION,
        "key": store.key,
        "fingerprint": store.fingerprint,
        "tokenizer": store.tokenizer.fingerprint,
        "reader": store.reader,
        "sources": list(store.sources),
        "by_source": [source.model_dump() for source in store.counts],
        "summary": store.summary.model_dump(),
        "files": files,
        "train": entries(store.train),
        "validation": entries(store.validation),
        "template": store.template.model_dump() if store.template else None,
        "train_marks": entries(store.marks.train) if store.marks else [],
        "validation_marks": entries(store.marks.validation) if store.marks else [],
    }
    store.tokenizer.save(store.folder)
    write_json(store.folder / MANIFEST, manifest)


def open_store(folder: Path, *, verify: bool = True) -> Store:
    folder = folder.absolute()
    again = "Run the same `lm prepare` command again."
    if not (folder / MANIFEST).exists():
        raise DamagedStore(f"The token store {folder} is unfinished. {again}")

    def tokens(entries: list[_Span], kinds: int | None = None) -> Tokens:
        spans = [Span(folder / e.file, e.dtype, e.offset, e.tokens) for e in entries]
        return Tokens(spans, kinds or tokenizer.vocab_size)

    try:
        found = read_record(folder / MANIFEST, _Manifest, FORMAT_VERSION, upgrades.store)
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
    store = Store(folder, found.key, tokenizer, *splits, found.fingerprint, found.summary)
    if found.template:
        marks = Marks(*(tokens(m, MARK_KINDS) for m in (found.train_marks, found.validation_marks)))
        store = replace(store, template=found.template, marks=marks)
    return replace(store, sources=found.sources, counts=found.by_source, reader=found.reader)


def _verify(folder: Path, files: dict[str, _File]) -> None:
    is_small = sum(file.bytes for file in files.values()) <= ALWAYS_VERIFIED_BYTES
    doubtful = []
    for name, file in files.items():
        path = folder / name
        if not path.is_file():
            raise UserError(f"{path} is missing.")
        stat = path.stat()
        if stat.st_size != file.bytes:
            raise UserError(f"{path} has {stat.st_size:,} bytes, not {file.bytes:,}.")
        if is_small or stat.st_mtime_ns != file.modified:
            doubtful.append((path, stat, file))
    why = "" if is_small else ", which was copied or touched"
    with Activity(f"checking {folder}{why}", sum(file.bytes for *_, file in doubtful)) as activity:
        for path, stat, file in doubtful:
            rehash = partial(sha256, path, activity.advance)
            found = rehash() if is_small else remembered([(path, stat)], "sha256", rehash)
            if found != file.sha256:
                raise UserError(f"{path} does not match its checksum.")
