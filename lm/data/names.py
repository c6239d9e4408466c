"""What a SOURCE names: files of text, files of tokens, a store, or a data set on the hub."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

from lm.config.data import Name
from lm.data import token_files
from lm.data.store.manifest import is_store
from lm.errors import UserError
from lm.files import full_path
from lm.ingest.readers.archives import is_archive
from lm.ingest.readers.compression import read_start
from lm.ingest.readers.rows import Listener
from lm.ingest.readers.text import SAMPLE
from lm.ingest.sources.base import TextSource
from lm.ingest.sources.builtin import PythonManual, python_modules
from lm.ingest.sources.files import Files
from lm.ingest.sources.hub import HubDataset, unpinned
from lm.ingest.sources.pairs import AlignedFiles
from lm.network.downloads import download
from lm.runtime.progress import Activity

Found = TextSource | list[Path] | Path  # text, files of tokens, or a store's folder


def resolve(source: Name, exclude: Sequence[str], listener: Listener) -> list[Found]:
    if isinstance(source, tuple):
        return [AlignedFiles((_one_file(source[0]), _one_file(source[1])))]
    if source == "builtin:python":
        return [PythonManual(), Files(python_modules(), exclude)]
    if source.startswith("hf:"):
        return [HubDataset.named(source)]
    if re.match(r"https?://", source):
        return resolve(str(download(source)), exclude, listener)
    if re.match(r"\w+://", source):
        raise UserError(f"lm cannot read {source}. Copy or mount it, and give the local path.")

    return _local(os.path.expanduser(source), exclude, listener)


def _one_file(name: str) -> Path:
    path = download(name) if re.match(r"https?://", name) else Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"Pairs come from two files, and {name} is not a file.")
    return path


def label(name: Name) -> str:
    """As UTF-8 in any locale, since it names a curve."""
    text = unpinned(name) if isinstance(name, str) else " and ".join(name)
    return text.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


def _local(path: str, exclude: Sequence[str], listener: Listener) -> list[Found]:
    def tokens_among(files: Files) -> list[Found]:
        paths = [Path(found) for found in files.walk(listener)]
        return [paths if files.named else token_files.without_tests(paths, listener)]

    if os.path.isdir(path):
        if is_store(Path(path)):
            return [Path(path)]
        if tokens := token_files.in_folder(Path(path), listener):
            return tokens_among(Files([str(found) for found in tokens], exclude))
        return [Files([path], exclude)]
    if os.path.isfile(path):  # A name such as x[1].txt is a file before it is a pattern.
        files = Files([path], exclude, named=True)
    elif os.path.exists(path):
        raise UserError(f"{path} is a pipe or a device. lm reads more than once, so save it first.")
    elif archive := next((above for above in Path(path).parents if above.is_file()), None):
        if not is_archive(archive, read_start(archive, SAMPLE)):
            raise UserError(f"No file or folder matches {path}, since {archive} is no archive.")
        inside = Path(path).relative_to(archive).as_posix()
        return [Files([str(archive)], exclude, named=True, inside=inside)]
    else:
        with Activity(f"listing {path}"):
            matches = sorted(glob.glob(path, recursive=True))
        if "**" in path:  # It matches folders and what they hold, which would be twice.
            matches = [match for match in matches if not os.path.isdir(match)]
        if not matches:
            raise UserError(f"No file or folder matches {path or 'an empty name'}.")
        base = os.path.dirname(re.split(r"[*?[]", path)[0])
        files = Files(matches, exclude, glob_base=base)
    if all(token_files.has_token_suffix(Path(root)) for root in files.roots):
        return tokens_among(files)
    if all(is_store(Path(root)) for root in files.roots):
        return [Path(root) for root in files.roots]
    return [files]


def short_name(sources: Sequence[str]) -> str:
    """A name for a run folder, such as `notes` for `~/notes/*.md`."""
    source = sources[0]
    if source.startswith(("hf:", "builtin:")):
        parts = re.split(r"[:@#]", source)[1].split("/")
    elif re.match(r"https?://", source):
        parts = urlsplit(source).path.split("/")
    else:
        parts = list(full_path(source).parts)
    stems = [part.split(".")[0] for part in parts if "*" not in part and "?" not in part]
    telling = [stem for stem in stems if stem not in ("", os.sep, "input", "train")]
    return re.sub(r"[^\w-]+", "-", telling[-1]).strip("-") if telling else "data"
