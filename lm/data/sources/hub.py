"""`hf:owner/name`: a data set on Hugging Face's hub, streamed a shard at a time."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from lm.config.schema import DataConfig
from lm.data.readers.rows import Row
from lm.data.sources.base import Part, TextSource
from lm.data.sources.columns import row_documents
from lm.data.sources.files import Files
from lm.data.store.tally import Tally
from lm.network import hub

_ADVICE = "Check hf:owner/name[:config[:split]], or download its files and give those."


@dataclass(frozen=True)
class HubDataset(TextSource):
    name: str
    config: str | None
    split: str
    is_remote = True

    def parts(self, config: DataConfig, tally: Tally) -> Iterator[Part]:
        dataset = hub.stream_dataset(self.name, self.config, self.split, _ADVICE)

        def rows(shard: int) -> Iterator[Row]:
            with hub.reading(f"the data set {self.name}", _ADVICE):
                for number, values in enumerate(dataset.shard(dataset.num_shards, shard), start=1):
                    yield Row(values, f"{self.name}, shard {shard + 1}, row {number}")

        for shard in range(dataset.num_shards):
            yield partial(row_documents, rows(shard), config, tally, "a shard")

    def identity(self) -> object:
        local = Files([self.name]).content_hash() if os.path.isdir(self.name) else None
        return [self.name, self.config, self.split, local]
