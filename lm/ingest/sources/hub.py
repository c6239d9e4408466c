"""`hf:owner/name`: a data set on Hugging Face's hub, streamed a shard at a time from one commit.

A source is pinned by adding `#COMMIT` to it, and a run's settings hold it in that form.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from lm.config.data import DataConfig
from lm.errors import UserError, log
from lm.files import cache_folder, digest, full_path, read_json, write_json
from lm.ingest.readers.rows import Row
from lm.ingest.sources.base import Part, Reading, TextSource
from lm.ingest.sources.columns import row_documents
from lm.ingest.sources.files import Files
from lm.ingest.summary import Tally
from lm.network import hub
from lm.network.datasets import commit_of, stream_dataset

_FORM = "hf:owner/name[@revision][:config[:split]]"
_ADVICE = f"Check {_FORM}, or download its files and give those."
_PINNED = re.compile(r"(hf:.+)#([0-9a-f]{40})")


@dataclass(frozen=True)
class HubDataset(TextSource):
    name: str
    config: str | None
    split: str
    revision: str | None = None
    is_remote = True

    @staticmethod
    def named(source: str) -> "HubDataset":
        pinned = _PINNED.fullmatch(source)
        spelled = unpinned(source).removeprefix("hf:")
        revision = None
        if not os.path.isdir(spelled.split(":")[0]) and (found := re.search(r"@([^:]+)", spelled)):
            spelled = spelled.replace(found[0], "", 1)
            revision = found[1]
        name, config, split, *extra = [*spelled.split(":"), "", ""]
        if not name or any(extra):
            raise UserError(f"{source} should look like {_FORM}.")
        if revision and os.path.isdir(name):
            raise UserError(f"{name} is a local folder, so it has no revision {revision}.")
        return HubDataset(name, config or None, split or "train", pinned[2] if pinned else revision)

    @cached_property
    def commit(self) -> str | None:
        """None for a local folder. It is asked for once, so that every reading agrees."""
        return None if os.path.isdir(self.name) else commit_of(self.name, self.revision, _ADVICE)

    def parts(self, reading: Reading, tally: Tally) -> Iterator[Part]:
        dataset = self._stream()

        def rows(shard: int) -> Iterator[Row]:
            with hub.reading(f"the data set {self.name}", _ADVICE):
                for number, values in enumerate(dataset.shard(dataset.num_shards, shard), start=1):
                    yield Row(values, f"{self.name}, shard {shard + 1}, row {number}")

        for shard in range(dataset.num_shards):
            yield partial(row_documents, rows(shard), reading, tally, "a shard")

    def part_sizes(self, first: int = 0, stop: int | None = None) -> list[int | None]:
        """A commit never changes, so with a `stop`, the hub need not be asked."""
        return [None] * ((self._stream().num_shards if stop is None else stop) - first)

    def _stream(self) -> Any:
        return stream_dataset(self.name, self.config, self.split, _ADVICE, self.commit)

    def identity(self) -> object:
        version = self.commit or Files([self.name]).content_hash()
        return [self.name, self.config, self.split, version]


def unpinned(source: str) -> str:
    """As the user gave it."""
    return found[1] if (found := _PINNED.fullmatch(source)) else source


def to_pin(config: DataConfig) -> list[str]:
    """The sources on the hub that name no commit yet."""
    named = [s for s in (*config.sources, *config.val) if s.startswith("hf:") and s == unpinned(s)]
    return [source for source in named if not os.path.isdir(HubDataset.named(source).name)]


def with_pins(config: DataConfig, earlier: Sequence[str]) -> DataConfig:
    """Each source that is among the `earlier` ones gets the commit that it had there."""
    pins = {unpinned(source): source for source in earlier}
    sources = tuple(pins.get(name, name) for name in config.sources)
    val = tuple(pins.get(name, name) for name in config.val)
    return config.model_copy(update={"sources": sources, "val": val})


@contextmanager
def pinning(config: DataConfig, out: object = None) -> Iterator[DataConfig]:
    """Pins the hub's data sets while a store is built, and for the command that resumes that."""
    if not (names := to_pin(config)):
        yield config
        return
    place = full_path(out) if isinstance(out, Path) else out
    command = digest([config.model_dump(), str(place) if place else None])
    unfinished = cache_folder("commits") / f"unfinished-{command[:32]}.json"
    try:
        pins = read_json(unfinished)
        log.info("Keeping to %s, as when this was interrupted.", ", ".join(pins))
    except UserError:
        pins = [f"{name}#{HubDataset.named(name).commit}" for name in names]
        with suppress(OSError):  # With no record, a resume at another commit starts anew.
            write_json(unfinished, pins)
    try:
        yield with_pins(config, pins)
    except UserError as error:
        if not isinstance(error, hub.Unavailable):  # A later commit may mend what was refused.
            unfinished.unlink(missing_ok=True)
        raise
    unfinished.unlink(missing_ok=True)
