"""What the .gitignore files of a folder, and of those above it, say to leave out."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FILE_NAME = ".gitignore"
REASON = "what .gitignore names"


@dataclass(frozen=True)
class Ignored:
    """Paths are relative to the source, with `/` between their parts and after a folder's name."""

    # For each file: the start that a path loses, the start that it gains, and the patterns.
    rules: tuple[tuple[str, str, Any], ...] = ()

    def adding(self, text: str, folder: str, way_down: str = "") -> "Ignored":
        """`text` is a .gitignore in `folder`, or else in one that is `way_down` from the source."""
        from pathspec import GitIgnoreSpec

        patterns: list[Any] = []
        for line in text.splitlines():
            try:
                patterns += GitIgnoreSpec.from_lines([line], backend="simple").patterns
            except ValueError:  # Git passes over a pattern that is not valid.
                continue
        spec = GitIgnoreSpec(patterns, backend="simple")
        return Ignored((*self.rules, (folder, way_down, spec)))

    def has(self, path: str) -> bool:
        """The nearest file that speaks of it decides."""
        for folder, way_down, spec in reversed(self.rules):
            verdict = spec.check_file(way_down + path.removeprefix(folder)).include
            if verdict is not None:
                return bool(verdict)
        return False

    @property
    def has_everything(self) -> bool:
        """As with `data/` or `*`, which keep data out of a repository."""
        return self.has("a name that no pattern is written for")


def read(folder: str | Path) -> str:
    path = Path(folder, FILE_NAME)
    return path.read_text("utf-8-sig", "surrogateescape") if path.is_file() else ""


def inherited(folder: str) -> Ignored:
    """From the folders above this one, up to the top of its repository, if it is in one."""
    full = Path(folder).resolve()
    ignored = Ignored()
    top = next((each for each in (full, *full.parents) if os.path.exists(each / ".git")), full)
    for above in reversed(full.parents):
        if above.is_relative_to(top) and (text := read(above)):
            ignored = ignored.adding(text, "", f"{full.relative_to(above).as_posix()}/")
    return ignored
