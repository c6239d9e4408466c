"""`builtin:python`: text that comes with every Python, so that the demo needs no download."""

import sysconfig
from collections.abc import Iterator
from pathlib import Path

from lm.files import digest
from lm.ingest.sources.base import Document, Part, Reading, TextSource
from lm.ingest.summary import Tally


class PythonManual(TextSource):
    """The reference manual's topics, as `help()` shows them."""

    def __init__(self) -> None:
        from pydoc_data.topics import topics

        self._texts = [topics[name] for name in sorted(topics)]

    def parts(self, reading: Reading, tally: Tally) -> Iterator[Part]:
        yield lambda: (Document.of(text, "Python's manual") for text in self._texts)

    def part_sizes(self, first: int = 0, stop: int | None = None) -> list[int | None]:
        return [None]

    def identity(self) -> object:
        return digest(self._texts)


def python_modules() -> list[str]:
    """Without the build's own settings, which are one huge table of paths that nobody wrote."""
    paths = Path(sysconfig.get_path("stdlib")).glob("*.py")
    return sorted(str(path) for path in paths if not path.name.startswith("_sysconfigdata"))
