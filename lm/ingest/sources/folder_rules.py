"""The rules for a folder, applied to a list of names, as an archive or a bucket gives."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from lm.ingest.sources import clutter, gitignore
from lm.ingest.sources.gitignore import Ignored
from lm.ingest.sources.listing import excluded


def add_telling_names(found: dict[str, list[str]], parts: Sequence[str]) -> None:
    """Notes, by folder, the names in a file's path that say what kind of folder holds them."""
    for n, name in enumerate(parts):
        if name in clutter.TELLING_NAMES:
            names = found.setdefault("/".join(parts[:n]), [])
            names[:] = {*names, name}


@dataclass
class FolderRules:
    """Names are relative to `top`, with `/` between their parts."""

    top: str
    exclude: Sequence[str]
    telling_names: Mapping[str, Collection[str]]  # by folder
    gitignores: Mapping[str, str]  # by folder
    skipped: Callable[[str, str], None]  # It hears the reason and the place, once for a folder.
    in_archive: bool
    outright: str = ""  # All that the user spelled out is read, whatever it is called.
    _ignored: dict[str, Ignored | None] = field(default_factory=dict)

    def allows(self, name: str) -> bool:
        ignored = self._ignored_in(name.rpartition("/")[0])
        return ignored is not None and not self._is_left_out(name, ignored, is_folder=False)

    def _ignored_in(self, folder: str) -> Ignored | None:
        """None if the folder is left out."""
        if folder not in self._ignored:
            self._ignored[folder] = self._enter(folder)
        return self._ignored[folder]

    def _enter(self, folder: str) -> Ignored | None:
        ignored = self._ignored_in(folder.rpartition("/")[0]) if folder else Ignored()
        if ignored is None or (folder and self._is_left_out(folder, ignored, is_folder=True)):
            return None
        start = f"{folder}/" if folder else ""
        rules = self.gitignores.get(folder)
        if not rules or (self.outright and self.outright.startswith(start)):
            return ignored
        return ignored.adding(rules, start)

    def _is_left_out(self, name: str, ignored: Ignored, is_folder: bool) -> bool:
        reason = excluded(f"{self.top}/{name}", self.exclude, self.in_archive)
        if not (reason or self.outright.startswith(f"{name}/")):
            reason = self._reason(name, is_folder, ignored)
        if reason:
            self.skipped(reason, f"{self.top}/{name}")
        return bool(reason)

    def _reason(self, path: str, is_folder: bool, ignored: Ignored) -> str | None:
        name = path.rpartition("/")[2]
        if name.startswith(".") or name == "__MACOSX":
            return "hidden files and folders" + (" in archives" if self.in_archive else "")
        if is_folder and (reason := clutter.folder_reason(name, self.telling_names.get(path, ()))):
            return reason
        if not is_folder and (reason := clutter.name_reason(name)):
            return reason
        return gitignore.REASON if ignored.has(f"{path}/" if is_folder else path) else None
