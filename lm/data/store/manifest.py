"""A token store: shards of ids, their tokenizer, and a manifest that is written last."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

from lm import upgrades
from lm.data.store.schema import Contents, SourceCounts, StoredFile, StoredSpan, StoreManifest
from lm.data.store.tokens import MARK_KINDS, NO_MARKS, Span, Tokens, fingerprint, joined
from lm.data.template import Template
from lm.errors import Caution, UserError, log, some
from lm.files import digest, write_json
from lm.ingest.checksums import remembered, sha256
from lm.ingest.summary import Summary
from lm.records import NewerFormat, read_record
from lm.runtime.progress import Activity
from lm.tokenizer.base import Tokenizer
from lm.tokenizer.stored import load_tokenizer

FORMAT_VERSION = 4
# The rules by which text is read and split. Raise it when the same input would give other tokens.
READER = 3
MANIFEST = "lm-store.json"
WORK_FILE = "lm-unfinished.sqlite"
WORK_FOLDER = "lm-unfinished"  # of a store that workers make
SOURCES_SHOWN = 20
_MUCH_HELD_OUT = 0.05  # tokens, for each one that is trained on
ALWAYS_VERIFIED_BYTES = 256 << 20  # A larger store is hashed again only where its files changed.


class DamagedStore(UserError):
    """A store whose files are not what its manifest describes."""


class SourceTokens(NamedTuple):
    name: str
    train: Tokens
    validation: Tokens
    train_marks: Tokens = NO_MARKS  # Examples have one for each token.
    validation_marks: Tokens = NO_MARKS
    is_held_out: bool = False
    is_given: bool = False

    def without_training(self) -> "SourceTokens":
        return self._replace(train=self.train.part(0, 0), train_marks=NO_MARKS)

    def counts(self) -> SourceCounts:
        return SourceCounts(
            name=self.name,
            train_tokens=len(self.train),
            validation_tokens=len(self.validation),
            is_held_out=self.is_held_out,
            is_given=self.is_given,
        )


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
    example_format: str = "text"  # the name of the one that made it, which may be a plug-in's
    contents: Contents = "documents"
    template: Template | None = None  # This and the marks are for a store of examples.
    train_marks: Tokens = NO_MARKS
    validation_marks: Tokens = NO_MARKS
    reader: int = READER  # that made it
    text: "Store | None" = None  # the plain text that a run mixes with these examples
    address: str | None = None  # of the bucket that it was put in

    @property
    def labels(self) -> tuple[str, ...]:
        return self.template.labels if self.template else ()

    def files(self) -> set[Path]:
        """Its own shards, and those of others that it refers to."""
        sides = self.train, self.validation, self.train_marks, self.validation_marks
        return {span.path for tokens in sides for span in tokens.spans}

    def by_source(self) -> list[SourceTokens]:
        names = _distinct([source.name for source in self.counts])
        in_train = pairwise(accumulate((c.train_tokens for c in self.counts), initial=0))
        in_validation = pairwise(accumulate((c.validation_tokens for c in self.counts), initial=0))
        places = zip(names, self.counts, in_train, in_validation, strict=True)
        return [
            SourceTokens(
                name,
                self.train.part(*train),
                self.validation.part(*validation),
                self.train_marks.part(*train),
                self.validation_marks.part(*validation),
                is_held_out=source.is_held_out,
                is_given=source.is_held_out or source.is_given,
            )
            for name, source, train, validation in places
        ]

    def as_one_source(self, name: str = "all") -> SourceTokens:
        return SourceTokens(
            name, self.train, self.validation, self.train_marks, self.validation_marks
        )

    def with_sources(self, sources: Sequence[SourceTokens]) -> "Store":
        """With their tokens in place of its own. The caller must see to its fingerprint."""
        return replace(
            self,
            train=joined([source.train for source in sources]),
            validation=joined([source.validation for source in sources]),
            train_marks=joined([source.train_marks for source in sources]),
            validation_marks=joined([source.validation_marks for source in sources]),
            counts=[source.counts() for source in sources],
        )

    def fingerprinted(self) -> "Store":
        identity = fingerprint(self.train, self.validation, self.train_marks, self.validation_marks)
        if self.labels:  # The tokens have only their numbers.
            identity = digest([identity, self.labels])
        return replace(self, fingerprint=identity)

    def training_identity(self, source: SourceTokens) -> str:
        """The fingerprint of the dataset that is made of a source's training tokens."""
        return f"{self.fingerprint}/{len(source.train)}"

    @property
    def validation_identity(self) -> str:
        return f"{self.fingerprint}/validation"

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
        return replace(
            self,
            train=self.train.part(0, count),
            fingerprint=digest([self.fingerprint, count]),
            summary=self.summary.model_copy(update={"reached_max_tokens": True}),
            is_truncated=True,
        )

    def is_known_as(self, recorded: str | None) -> bool:
        """A truncated store is also known by the hash of its ids, as a copy of them would be."""
        if recorded == self.fingerprint:
            return True
        if not self.is_truncated:
            return False
        log.info("Reading the store once, to compare it with the run's corpus.")
        return recorded == fingerprint(self.train, self.validation)

    def describe(self) -> list[str]:
        summary = self.summary
        sources = self.by_source()
        if self.contents == "documents":
            duplicates = some(summary.duplicates, "duplicate")
            read = f"{some(summary.documents, 'document')}, {duplicates} removed"
        else:
            read = some(summary.documents, "example")
        lines = [
            f"Corpus: {some(summary.files, 'file')}, {read}; {len(self.train):,} tokens for "
            f"training and {len(self.validation):,} for validation; a vocabulary of "
            f"{self.tokenizer.vocab_size:,}."
        ]
        if len(sources) > 1:
            lines += [
                f"  {name}: {len(train):,} for training and {len(validation):,} for validation"
                for name, train, validation, *_ in sources[:SOURCES_SHOWN]
            ]
        if len(sources) > SOURCES_SHOWN:
            lines.append(f"  and {len(sources) - SOURCES_SHOWN:,} more")
        lines += summary.notes()
        if empty := [s.name for s in sources if not (s.train or s.is_held_out)]:
            lines.append(Caution(f"no training tokens came from {', '.join(empty):.300}."))
        if len(sources) > SOURCES_SHOWN and len(self.validation) > _MUCH_HELD_OUT * len(self.train):
            lines.append(
                Caution(
                    f"each of these {len(sources):,} sources is split by itself. To make them "
                    "one, name their folder, or put quotation marks around the glob."
                )
            )
        lines.append(f"Its tokens are in {self.address or self.folder}.")
        return lines + self.text.describe() if self.text else lines


def _distinct(names: Sequence[str]) -> list[str]:
    """They name curves in the metrics."""
    seen: Counter[str] = Counter()
    distinct = []
    for name in names:
        seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return distinct


def is_store(folder: Path) -> bool:
    return any((folder / name).exists() for name in (MANIFEST, WORK_FILE, WORK_FOLDER))


def write_store(store: Store) -> None:
    def name(path: Path) -> str:
        """A store's own shards are named relative to it, so that it can be moved."""
        return path.name if path.parent == store.folder else str(path)

    def entries(tokens: Tokens) -> list[StoredSpan]:
        return [
            StoredSpan(
                file=name(span.path), dtype=span.dtype, offset=span.offset, tokens=span.count
            )
            for span in tokens.spans
        ]

    def described(path: Path) -> StoredFile:
        stat = path.stat()
        checksum = sha256(path, activity.advance)
        return StoredFile(bytes=stat.st_size, modified=stat.st_mtime_ns, sha256=checksum)

    paths = sorted(store.files())
    with Activity("writing checksums", sum(path.stat().st_size for path in paths)) as activity:
        files = {name(path): described(path) for path in paths}
    manifest = StoreManifest(
        key=store.key,
        fingerprint=store.fingerprint,
        tokenizer=store.tokenizer.fingerprint,
        reader=store.reader,
        sources=tuple(store.sources),
        by_source=tuple(store.counts),
        summary=store.summary,
        files=files,
        train=entries(store.train),
        validation=entries(store.validation),
        example_format=store.example_format,
        contents=store.contents,
        template=store.template,
        train_marks=entries(store.train_marks),
        validation_marks=entries(store.validation_marks),
    )
    store.tokenizer.save(store.folder)
    write_json(store.folder / MANIFEST, {"format_version": FORMAT_VERSION} | manifest.model_dump())


def open_store(folder: Path, *, verify: bool = True) -> Store:
    folder = folder.absolute()
    again = "Run the same `lm prepare` command again."
    if not (folder / MANIFEST).exists():
        raise DamagedStore(f"The token store {folder} is unfinished. {again}")

    def tokens(entries: list[StoredSpan], kinds: int) -> Tokens:
        spans = [Span(folder / e.file, e.dtype, e.offset, e.tokens) for e in entries]
        return Tokens(spans, kinds)

    try:
        found = read_record(folder / MANIFEST, StoreManifest, FORMAT_VERSION, upgrades.store)
        tokenizer = load_tokenizer(folder)
        if tokenizer.fingerprint != found.tokenizer:
            raise UserError(f"its tokenizer is not the one that {MANIFEST} names.")
        if verify:
            _verify(folder, found.files)
    except NewerFormat:
        raise
    except UserError as error:
        raise DamagedStore(f"The token store {folder} is damaged: {error} {again}") from None
    return Store(
        folder,
        found.key,
        tokenizer,
        train=tokens(found.train, tokenizer.vocab_size),
        validation=tokens(found.validation, tokenizer.vocab_size),
        fingerprint=found.fingerprint,
        summary=found.summary,
        sources=found.sources,
        counts=found.by_source,
        example_format=found.example_format,
        contents=found.contents,
        template=found.template,
        train_marks=tokens(found.train_marks, MARK_KINDS),
        validation_marks=tokens(found.validation_marks, MARK_KINDS),
        reader=found.reader,
    )


def _verify(folder: Path, files: dict[str, StoredFile]) -> None:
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
