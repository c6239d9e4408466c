"""Taking stock of some SOURCEs: what kinds they are, and what identifies their content."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lm.config.data import DataConfig, Name
from lm.data.names import label, resolve
from lm.data.store.manifest import SourceTokens, Store, open_store
from lm.data.token_files import is_validation
from lm.errors import UserError
from lm.files import full_path
from lm.ingest.readers.rows import STRICT
from lm.ingest.sources.base import Reading, TextSource
from lm.ingest.sources.files import Files
from lm.ingest.summary import Tally
from lm.runtime.progress import Activity

Opened = TextSource | Store | list[Path]
SMALLEST_VALIDATION = 1000  # bytes, in files that count as a validation set only by their names


@dataclass
class Source:
    """What one SOURCE names. It is split, weighted and validated by itself."""

    name: str
    text: list[TextSource] = field(default_factory=list)
    stored: list[SourceTokens] = field(default_factory=list)
    token_files: list[Path] = field(default_factory=list)
    text_bytes: int = 0
    is_held_out: bool = False
    own_validation: "Source | None" = None  # its files of text that are named for validation

    @property
    def brings_validation(self) -> bool:
        """Whether the user chose its validation set, by naming files or by preparing a store."""
        has_files = self.own_validation or any(map(is_validation, self.token_files))
        return bool(has_files or any(part.validation for part in self.stored))


class Inputs:
    def __init__(
        self,
        names: Sequence[Name],
        reading: Reading,
        tally: Tally,
        verify: bool = True,
        by_split: bool = False,
    ):
        """With `by_split`, files that are named for validation or for a test are set apart."""
        reading.check()
        config = reading.data
        self._by_name: list[list[Opened]] = []
        self.sources: list[Source] = []
        for name in names:
            found = resolve(name, config.exclude, tally)
            items: list[Opened] = [
                open_store(each, verify=verify) if isinstance(each, Path) else each
                for each in found
            ]
            validation: list[Opened] = []
            if by_split:
                items, validation = _by_split(items, tally)
            source = _take_stock(label(name), items, tally)
            if validation and config.held_out:
                _note_replaced(validation, config, tally)
            elif validation:
                source.own_validation = _take_stock(label(name), validation, Tally(False))
                tally.summary.files += len(list(_paths(validation)))
                _check_size(source, source.own_validation, validation)
                items += validation
            self._by_name.append(items)
            self.sources.append(source)
        self.items = [item for items in self._by_name for item in items]
        self.text = [text for source in self.sources for text in source.text]
        self.stores = [item for item in self.items if isinstance(item, Store)]
        self.token_files = [path for source in self.sources for path in source.token_files]
        self.text_bytes = sum(source.text_bytes for source in self.sources)
        self.is_one_store = len(self.items) == len(self.stores) == 1
        if self.is_one_store and len(parts := self.sources[0].stored) > 1:
            self.sources = [Source(p.name, stored=[p], is_held_out=p.is_held_out) for p in parts]

    def identity(self) -> list[object]:
        def of(item: Opened) -> object:
            if isinstance(item, Store):
                return [item.fingerprint, len(item.train), str(item.folder), item.key]
            if isinstance(item, list):  # These stay where they are, so their place counts too.
                places = [str(path.absolute()) for path in item]
                return [places, Files(places, named=True).content_hash()]
            return item.identity()

        return [[of(item) for item in items] for items in self._by_name]


def _by_split(items: Sequence[Opened], tally: Tally) -> tuple[list[Opened], list[Opened]]:
    pairs = [i.by_split(tally) if isinstance(i, TextSource) else (i, None) for i in items]
    return [training for training, _ in pairs], [held for _, held in pairs if held is not None]


def _paths(items: Sequence[Opened]) -> Iterator[str]:
    texts = (item for item in items if isinstance(item, TextSource))
    return (path for text in texts for path in text.walk(STRICT))


def _check_size(source: Source, own: Source, validation: Sequence[Opened]) -> None:
    if own.text_bytes < min(SMALLEST_VALIDATION, source.text_bytes / 100):
        raise UserError(
            f"{', '.join(_paths(validation)):.300} is named as a validation set, and is too small "
            "for one. Rename it, leave it out with --exclude, or give it as --val."
        )


def _note_replaced(validation: Sequence[Opened], config: DataConfig, tally: Tally) -> None:
    named = set(map(full_path, config.val))
    for path in _paths(validation):
        if full_path(path) not in named:
            tally.skipped("validation files that --val replaces", path)


def _take_stock(name: str, items: Sequence[Opened], tally: Tally) -> Source:
    source = Source(name)
    for item in items:
        if isinstance(item, Store):
            source.stored += item.by_source()
        elif isinstance(item, list):
            source.token_files += item
            tally.summary.files += len(item)
        else:
            source.text.append(item)
            with Activity(f"listing {name}"):
                for path in item.walk(tally):
                    source.text_bytes += item.size_of(path)
                    tally.summary.files += 1
    # A shell gives train.bin and val.bin as two sources.
    source.is_held_out = bool(source.token_files) and all(map(is_validation, source.token_files))
    return source
