"""Taking stock of some SOURCEs: what kinds they are, and what identifies their content."""

import os
from collections.abc import Sequence
from pathlib import Path

from lm.config.schema import DataConfig
from lm.data.sources.base import TextSource
from lm.data.sources.files import Files
from lm.data.sources.names import resolve
from lm.data.store.manifest import Store, open_store
from lm.data.store.summary import Tally


class Inputs:
    def __init__(self, names: Sequence[str], config: DataConfig, tally: Tally, verify: bool = True):
        found = [source for name in names for source in resolve(name, config.exclude, tally)]
        self.sources = [open_store(s, verify=verify) if isinstance(s, Path) else s for s in found]
        self.text = [source for source in self.sources if isinstance(source, TextSource)]
        self.stores = [source for source in self.sources if isinstance(source, Store)]
        self.token_files = [path for s in self.sources if isinstance(s, list) for path in s]
        self.text_bytes = 0
        tally.summary.files += len(self.token_files)
        for path in (path for source in self.text for path in source.walk(tally)):
            tally.summary.files += 1
            self.text_bytes += os.path.getsize(path)

    def identity(self) -> list[object]:
        def of(source: TextSource | Store | list[Path]) -> object:
            if isinstance(source, Store):
                return [source.fingerprint, len(source.train), str(source.folder), source.key]
            if isinstance(source, list):  # These stay where they are, so their place counts too.
                places = [str(path.absolute()) for path in source]
                return [places, Files(places, named=True).content_hash()]
            return source.identity()

        return [of(source) for source in self.sources]
