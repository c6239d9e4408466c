"""Reading a corpus's text once through, with nothing stored."""

from collections.abc import Iterable, Iterator

from lm.config import DataConfig
from lm.data.documents import documents
from lm.data.sources import (
    StoreFolder,
    TextSource,
    TokenFiles,
    resolve,
)
from lm.data.store import open_store
from lm.data.summary import Summary, Tally
from lm.data.walk import Files
from lm.errors import UserError, log


class CorpusText:
    """Yields each document's text in pieces. The sources are checked when it is made."""

    def __init__(self, config: DataConfig):
        self._config, self._tally = config, Tally(Summary(), config.skip_broken)
        found = [s for name in config.sources for s in resolve(name, config.exclude, self._tally)]
        if any(isinstance(source, TokenFiles) for source in found):
            raise UserError(
                "Token files name no tokenizer. Make a store of them with `lm prepare`."
            )
        self._stores = [open_store(s.path) for s in found if isinstance(s, StoreFolder)]
        self._texts = [source for source in found if isinstance(source, TextSource)]

    def __iter__(self) -> Iterator[Iterable[str]]:
        summary = self._tally.summary
        for source in self._texts:
            summary.files += (
                sum(1 for _ in source.walk(self._tally)) if isinstance(source, Files) else 0
            )
        try:
            for document in documents(self._texts, self._config, self._tally):
                summary.documents += 1
                yield document.pieces()
        except UserError as error:
            raise UserError(
                f"{error} To use the reading options, make a store with `lm prepare`, and give "
                "that to --overlap."
            ) from None
        for store in self._stores:
            summary.documents += max(1, store.summary.documents)
            yield (store.tokenizer.decode(ids.tolist()) for ids in store.train.blocks())
        for note in summary.notes():
            log.info("%s", note)
        if not summary.documents:
            raise UserError(f"There is no text in {', '.join(self._config.sources)}.")
        log.info("Documents searched: %s.", f"{summary.documents:,}")
