"""Taking stock of some SOURCEs: what kinds they are, and what identifies their content."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lm.config import DataConfig
from lm.data.checksums import remembered, sha256
from lm.data.compression import content_suffix
from lm.data.rows import STRICT
from lm.data.sources import (
    HubDataset,
    PythonManual,
    StoreFolder,
    TextSource,
    TokenFiles,
    resolve,
)
from lm.data.store import Store, open_store
from lm.data.summary import Tally
from lm.data.walk import Files
from lm.files import digest


@dataclass
class Inputs:
    """Some SOURCEs, sorted by kind."""

    text: list[TextSource] = field(default_factory=list)
    token_files: list[Path] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    content: list[object] = field(default_factory=list)  # identifies all of it
    text_bytes: int = 0


def gather(names: Sequence[str], config: DataConfig, listing: Tally) -> Inputs:
    inputs = Inputs()
    for source in (found for name in names for found in resolve(name, config.exclude, listing)):
        if isinstance(source, StoreFolder):
            inputs.stores.append(store := open_store(source.path))
            inputs.content.append(
                [store.fingerprint, len(store.train), str(store.folder), store.key]
            )
        elif isinstance(source, TokenFiles):
            inputs.token_files += source.paths
            listing.summary.files += len(source.paths)
            # These stay where they are, so their place is part of what the store records.
            places = [str(path.absolute()) for path in source.paths]
            inputs.content.append([places, _hash_files(Files(places, named=True))])
        else:
            inputs.text.append(source)
            inputs.content.append(_identify(source))
            for path in source.walk(listing) if isinstance(source, Files) else ():
                listing.summary.files += 1
                inputs.text_bytes += os.path.getsize(path)
    return inputs


def _identify(source: TextSource) -> object:
    if isinstance(source, PythonManual):
        return digest(source.texts())
    if isinstance(source, HubDataset):
        local = _hash_files(Files([source.name])) if os.path.isdir(source.name) else None
        return [source.name, source.config, source.split, local]
    return [source.named, _hash_files(source)]


def _hash_files(files: Files) -> str:
    def compute() -> str:
        hasher = hashlib.sha256()
        for path in files.walk(STRICT):
            hasher.update(ascii((content_suffix(Path(path)), sha256(path))).encode())
        return hasher.hexdigest()

    return remembered(files.walk(STRICT), "content", compute)
