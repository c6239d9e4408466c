"""Examples from two files that are aligned by line."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from pathlib import Path

from lm.errors import UserError, some
from lm.ingest.checksums import sha256
from lm.ingest.readers.rows import BrokenRow, Row
from lm.ingest.readers.text import aligned_lines, find_encoding
from lm.ingest.sources.base import Document, Part, Reading, TextSource
from lm.ingest.summary import Tally

PAIR_COLUMNS = ("source", "target")


@dataclass(frozen=True)
class AlignedFiles(TextSource):
    """Line n of one file is the prompt for line n of the other."""

    paths: tuple[Path, Path]

    def parts(self, reading: Reading, tally: Tally) -> Iterator[Part]:
        yield partial(self._examples, reading, tally)

    def identity(self) -> object:
        return ["pairs", *map(sha256, self.paths)]

    def walk(self, listener: object) -> Iterator[str]:
        return map(str, self.paths)

    def _examples(self, reading: Reading, tally: Tally) -> Iterator[Document]:
        encodings = [find_encoding(path, reading.data.encoding, tally) for path in self.paths]
        self._check_lengths(encodings)
        reader = None
        for number, pair in self._numbered(encodings):
            place = f"{self.paths[0]} and {self.paths[1]}, line {number}"
            if "".join(pair).strip():
                row = Row(dict(zip(PAIR_COLUMNS, pair, strict=True)), place)
                reader = reader or reading.row_reader([row], tally, place)
                try:
                    yield from reader.read(row)
                except BrokenRow as error:
                    tally.broken(self._blank(number, pair) or error)

    def _blank(self, number: int, pair: tuple[str, ...]) -> BrokenRow | None:
        for path, other, line in zip(self.paths, self.paths[::-1], pair, strict=True):
            if not line.strip():
                return BrokenRow(f"{path}, line {number}: it is blank, but that of {other} is not.")
        return None

    def _numbered(self, encodings: list[str]) -> Iterator[tuple[int, tuple[str, ...]]]:
        return enumerate(
            zip_longest(*map(aligned_lines, self.paths, encodings), fillvalue=""), start=1
        )

    def _check_lengths(self, encodings: list[str]) -> None:
        """Blank lines at the end are an editor's, and shift nothing."""
        counts = [0, 0]
        lone = None
        for number, pair in self._numbered(encodings):
            has_text = [bool(line.strip()) for line in pair]
            counts = [number if has else count for has, count in zip(has_text, counts, strict=True)]
            if lone is None and has_text[0] != has_text[1]:
                path = self.paths[has_text.index(True)]
                lone = f"Line {number} of {path} is the first with no partner."
        if counts[0] != counts[1]:
            raise UserError(
                f"{self.paths[0]} has {some(counts[0], 'line')} and {self.paths[1]} has "
                f"{counts[1]:,}. Pairs go by line, so the files must be equally long. {lone}"
            )
