"""Reading a corpus's text once through, with nothing stored."""

from collections.abc import Iterable, Iterator

from lm.config.schema import DataConfig
from lm.data.sources.base import documents
from lm.data.sources.inputs import Inputs
from lm.data.store.summary import Tally
from lm.errors import UserError, log


class CorpusText:
    """Yields each document's text in pieces. The sources are checked when it is made."""

    def __init__(self, config: DataConfig):
        self._config, self._tally = config, Tally(config.skip_broken)
        self._inputs = Inputs(config.sources, config, self._tally)
        if self._inputs.token_files:
            raise UserError("Token files name no tokenizer. Make a store with `lm prepare`.")

    def __iter__(self) -> Iterator[Iterable[str]]:
        summary = self._tally.summary
        try:
            for document in documents(self._inputs.text, self._config, self._tally):
                summary.documents += 1
                yield document.pieces()
        except UserError as error:
            raise UserError(
                f"{error} To use the reading options, make a store with `lm prepare`, and give "
                "that to --overlap."
            ) from None
        for store in self._inputs.stores:
            summary.documents += max(1, store.summary.documents)
            yield (store.tokenizer.decode(ids.tolist()) for ids in store.train.blocks())
        for note in summary.notes():
            log.info("%s", note)
        if not summary.documents:
            raise UserError(f"There is no text in {', '.join(self._config.sources)}.")
        log.info("Documents searched: %s.", f"{summary.documents:,}")
