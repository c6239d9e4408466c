"""Whether some SOURCEs hold examples, judged from the first row of their first files."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from lm.data.formats.base import ExampleFormat
from lm.data.names import resolve
from lm.data.store.manifest import open_store
from lm.errors import UserError, log
from lm.ingest.readers.fields import UnknownField
from lm.ingest.sources.base import TextSource
from lm.ingest.sources.contents import NO_TABLES
from lm.ingest.summary import Tally
from lm.network.downloads import NotDownloaded

FILES_TO_READ = 20
_ABOUT_THE_DATA = ("readme", "license", "licence", "notice", "citation", "changelog")


def holds_examples(wanted: ExampleFormat) -> bool:
    """Of the `wanted` format. What cannot be read is left for `prepare` to explain."""
    try:
        verdicts = [each for name in wanted.data.sources for each in _verdicts(name, wanted)]
    except UnknownField:
        return True
    except NotDownloaded:
        log.info("Note: the data is not here yet, so this plan takes it for plain text.")
        return False
    except (UserError, OSError):
        return False
    return bool(verdicts) and all(verdicts)


def text_beside_examples(wanted: ExampleFormat) -> list[str]:
    """Those of its sources that hold no examples, if another one does."""
    names = wanted.data.sources
    if len(wanted.data.training) < 2:
        return []
    alone = [replace(wanted, data=wanted.data.model_copy(update={"sources": (n,)})) for n in names]
    others = [name for name, each in zip(names, alone, strict=True) if not holds_examples(each)]
    if len(others) == len(wanted.data.training):
        return []
    return [name for name in others if not Path(name).name.lower().startswith(_ABOUT_THE_DATA)]


def _verdicts(name: str, wanted: ExampleFormat) -> Iterator[bool]:
    for item in resolve(name, wanted.data.exclude, Tally(skip_broken=True)):
        if isinstance(item, TextSource):
            yield from _of_files(item, wanted)
        elif isinstance(item, Path):
            yield wanted.would_make(open_store(item, verify=False))
        else:
            yield False


class _Verdict(Exception):
    """Ends the reading of a file as soon as its kind is known."""

    def __init__(self, has_examples: bool):
        self.has_examples = has_examples


class _Listener(Tally):
    def skipped(self, reason: str, place: str) -> None:
        # Columns are entered once a table's first rows have shown that it holds examples.
        if self.summary.columns:
            raise _Verdict(True)
        is_about_the_data = Path(place).name.lower().startswith(_ABOUT_THE_DATA)
        if reason == NO_TABLES and not is_about_the_data:
            raise _Verdict(False)


def _of_files(source: TextSource, wanted: ExampleFormat) -> Iterator[bool]:
    listener = _Listener(skip_broken=True)
    for part in islice(source.parts(wanted, listener), 1 if source.is_remote else FILES_TO_READ):
        listener.summary.columns.clear()
        try:
            if next(part(), None):
                yield True
        except _Verdict as verdict:
            yield verdict.has_examples
