"""What a SOURCE names: files of text, files of tokens, a store, or a data set on the hub."""

import glob
import os
import re
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from urllib.parse import urlsplit

from lm import hub
from lm.data import store, token_files
from lm.data.rows import Listener
from lm.errors import UserError
from lm.files import LOCK_FILE
from lm.tokenizer.core import FILE_NAME as TOKENIZER_FILE

PYTHON = "builtin:python"


@dataclass(frozen=True)
class Files:
    """Text and tables. They are listed anew for each pass, so a long list is never held."""

    roots: Sequence[str]
    exclude: Sequence[str] = ()
    named: bool = False  # one file, given by name: it is an error if it cannot be used

    def walk(self, listener: Listener) -> Iterator[str]:
        for root in self.roots:
            if self.named:
                yield root
            elif os.path.isdir(root) and len(self.roots) == 1:
                yield from self._folder(root, listener, frozenset())
            else:
                yield from self._entry(root, listener, frozenset())

    def _entry(self, path: str, listener: Listener, above: frozenset[str]) -> Iterator[str]:
        name = os.path.basename(path.rstrip(os.sep))
        if any(fnmatch(name, p) or fnmatch(path, f"*{os.sep}{p}") for p in self.exclude):
            listener.skipped("what --exclude matches", path)
        elif name.startswith("."):
            listener.skipped("hidden files and folders", path)
        elif os.path.isfile(path):
            yield path
        elif not os.path.isdir(path):
            listener.skipped("broken links and special files", path)
        elif any(Path(folder).is_relative_to(os.path.realpath(path)) for folder in above):
            listener.skipped("link loops", path)
        elif _is_our_output(Path(path)):
            listener.skipped("runs, stores and results", path)
        else:
            yield from self._folder(path, listener, above)

    def _folder(self, path: str, listener: Listener, above: frozenset[str]) -> Iterator[str]:
        above |= {os.path.realpath(path)}
        for name in sorted(os.listdir(path)):
            yield from self._entry(os.path.join(path, name), listener, above)


@dataclass(frozen=True)
class HubDataset:
    name: str
    config: str | None
    split: str


@dataclass(frozen=True)
class PythonManual:
    """The reference manual's topics, which every Python installation holds for `help()`."""

    def texts(self) -> list[str]:
        from pydoc_data.topics import topics

        return [topics[name] for name in sorted(topics)]


@dataclass(frozen=True)
class TokenFiles:
    paths: Sequence[Path]


@dataclass(frozen=True)
class StoreFolder:
    path: Path


TextSource = Files | HubDataset | PythonManual
Source = TextSource | TokenFiles | StoreFolder


def resolve(source: str, exclude: Sequence[str], listener: Listener) -> list[Source]:
    if source == PYTHON:
        modules = Path(sysconfig.get_path("stdlib")).glob("*.py")
        # The build's own settings are one huge table of paths, not Python that people wrote.
        written = sorted(
            str(path) for path in modules if not path.name.startswith("_sysconfigdata")
        )
        return [PythonManual(), Files(written, exclude)]
    if source.startswith("hf:"):
        name, config, split, *extra = [*source[3:].split(":"), "", ""]
        if not name or any(extra):
            raise UserError(f"{source} should look like hf:owner/name[:config[:split]].")
        return [HubDataset(name, config or None, split or "train")]
    if re.match(r"https?://", source):
        return resolve(str(hub.download(source)), exclude, listener)
    if re.match(r"\w+://", source):
        raise UserError(f"lm cannot read {source}. Copy or mount it, and give the local path.")

    path = os.path.expanduser(source)
    if os.path.isdir(path):
        if store.is_store(Path(path)):
            return [StoreFolder(Path(path))]
        tokens = token_files.in_folder(Path(path), listener)
        return [TokenFiles(tokens) if tokens else Files([path], exclude)]
    if os.path.exists(path) and not os.path.isfile(path):
        raise UserError(
            f"{source} is a pipe or a device. lm reads more than once, so save it first."
        )
    named = os.path.isfile(path)  # A name such as x[1].txt is a file before it is a pattern.
    matches = [path] if named else sorted(glob.glob(path, recursive=True))
    if "**" in path and not named:  # It matches folders and what they hold, which would be twice.
        matches = [match for match in matches if not os.path.isdir(match)]
    if not matches:
        raise UserError(f"No file or folder matches {source or 'an empty name'}.")
    if all(token_files.has_token_suffix(Path(match)) for match in matches):
        return [TokenFiles([Path(match) for match in matches])]
    if len(matches) > 1 and all(store.is_store(Path(match)) for match in matches):
        return [StoreFolder(Path(match)) for match in matches]
    return [Files(matches, exclude, named)]


def short_name(sources: Sequence[str]) -> str:
    """A name for a run folder, such as `notes` for `~/notes/*.md`."""
    source = sources[0]
    if source.startswith(("hf:", "builtin:")):
        parts = source.split(":")[1].split("/")
    elif re.match(r"https?://", source):
        parts = urlsplit(source).path.split("/")
    else:
        parts = list(Path(os.path.abspath(os.path.expanduser(source))).parts)
    stems = [part.split(".")[0] for part in parts if "*" not in part and "?" not in part]
    telling = [stem for stem in stems if stem not in ("", os.sep, "input", "train")]
    return re.sub(r"[^\w-]+", "-", telling[-1]).strip("-") if telling else "data"


def _is_our_output(folder: Path) -> bool:
    """Training on a folder that holds its own run must not change that run's corpus."""
    is_results = (folder / "results.json").exists() and (folder / "predictions").is_dir()
    has_lock = (folder / LOCK_FILE).exists()
    return is_results or has_lock or (folder / TOKENIZER_FILE).exists()
