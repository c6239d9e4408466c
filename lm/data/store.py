"""A token store: shards of ids, their tokenizer, and a manifest that is written last."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from lm.data.checksums import remembered, sha256
from lm.data.summary import Summary
from lm.data.tokens import Span, Tokens, fingerprint
from lm.errors import UserError, log, some
from lm.files import NewerFormat, digest, read_versioned, write_json
from lm.tokenizer.core import Tokenizer

FORMAT_VERSION = 1
MANIFEST = "lm-store.json"
WORK_FILE = "lm-unfinished.sqlite"
ALWAYS_VERIFIED_BYTES = 256 << 20  # A larger store is hashed again only where its files changed.


class DamagedStore(UserError):
    """A store whose files are not what its manifest describes."""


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
    is_cut: bool = False

    def up_to(self, count: int | None) -> "Store":
        """With no more training tokens than that. None is read, so their fingerprint is derived."""
        if count is None or count >= len(self.train):
            return self
        return replace(
            self,
            train=Tokens(self.train.between(0, count), self.train.vocab_size),
            fingerprint=digest([self.fingerprint, count]),
            summary=self.summary.model_copy(update={"reached_max_tokens": True}),
            is_cut=True,
        )

    def is_known_as(self, recorded: str | None) -> bool:
        """Runs of releases 0.1 and 0.2 know a cut store by the hash of its ids."""
        if recorded == self.fingerprint or not self.is_cut:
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


def write_store(
    folder: Path,
    key: str,
    tokenizer: Tokenizer,
    train: Tokens,
    validation: Tokens,
    summary: Summary,
    sources: Sequence[str] = (),
) -> None:
    def name(path: Path) -> str:
        """A store's own shards are named relative to it, so that it can be moved."""
        return path.name if path.parent == folder else str(path)

    def entries(tokens: Tokens) -> list[dict[str, Any]]:
        return [
            {"file": name(s.path), "dtype": s.dtype, "offset": s.offset, "tokens": s.count}
            for s in tokens.spans
        ]

    paths = sorted({span.path for span in (*train.spans, *validation.spans)})
    manifest = {
        "format_version": FORMAT_VERSION,
        "key": key,
        "fingerprint": fingerprint(train, validation),
        "tokenizer": tokenizer.fingerprint,
        "sources": list(sources),
        "summary": summary.model_dump(),
        "files": {
            name(p): {
                "bytes": p.stat().st_size,
                "modified": p.stat().st_mtime_ns,
                "sha256": sha256(p),
            }
            for p in paths
        },
        "train": entries(train),
        "validation": entries(validation),
    }
    tokenizer.save(folder)
    write_json(folder / MANIFEST, manifest)


def open_store(folder: Path, *, under_lock: bool = False, verify: bool = True) -> Store:
    """Only its builder may open a store that is being replaced: to others, it is stale."""
    folder = folder.absolute()
    again = "Run the same `lm prepare` command again."
    if not (folder / MANIFEST).exists() or ((folder / WORK_FILE).exists() and not under_lock):
        raise DamagedStore(f"The token store {folder} is unfinished. {again}")
    try:
        manifest = read_versioned(folder / MANIFEST, FORMAT_VERSION)
        tokenizer = Tokenizer.load(folder)
        if tokenizer.fingerprint != manifest["tokenizer"]:
            raise UserError("its tokenizer is not the one that made it.")
        if verify:
            _verify(folder, manifest["files"])
        train, validation = (
            Tokens(
                [Span(folder / e["file"], e["dtype"], e["offset"], e["tokens"]) for e in entries],
                tokenizer.vocab_size,
            )
            for entries in (manifest["train"], manifest["validation"])
        )
        summary = Summary.model_validate(manifest["summary"])
        key, ids_hash = manifest["key"], manifest["fingerprint"]
    except NewerFormat:
        raise
    except (KeyError, TypeError, ValueError) as error:
        reason = error if isinstance(error, UserError) else f"its manifest is off ({error!r:.80})."
        raise DamagedStore(f"The token store {folder} is damaged: {reason} {again}") from None
    return Store(
        folder, key, tokenizer, train, validation, ids_hash, summary, manifest.get("sources", ())
    )


def _verify(folder: Path, files: dict[str, dict[str, Any]]) -> None:
    is_small = sum(file["bytes"] for file in files.values()) <= ALWAYS_VERIFIED_BYTES
    for name, file in files.items():
        path = folder / name
        if not path.is_file():
            raise UserError(f"{path} is missing.")
        stat = path.stat()
        if stat.st_size != file["bytes"]:
            raise UserError(f"{path} has {stat.st_size:,} bytes, not {file['bytes']:,}.")
        if is_small or stat.st_mtime_ns != file["modified"]:
            found = (
                sha256(path) if is_small else remembered([path], "sha256", partial(_rehash, path))
            )
            if found != file["sha256"]:
                raise UserError(f"{path} does not match its checksum.")


def _rehash(path: Path) -> str:
    log.info("Checking %s, which has been copied or touched since the store was made.", path)
    return sha256(path)
