"""What a SOURCE names: files of text, files of tokens, a store, or a source with a prefix."""

import glob
import os
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from lm.config.addresses import with_secrets
from lm.config.data import Name
from lm.data import token_files
from lm.data.store.in_bucket import copy_of_store, described_store, holds_store, last_copy_of_store
from lm.data.store.manifest import MANIFEST, Store, is_store
from lm.errors import UserError, log
from lm.files import full_path
from lm.ingest.readers.archives import is_archive
from lm.ingest.readers.compression import read_start
from lm.ingest.readers.rows import Listener
from lm.ingest.readers.text import SAMPLE
from lm.ingest.sources.base import TextSource
from lm.ingest.sources.bucket_files import (
    BucketFiles,
    before_wildcard,
    matching,
    tells_of_its_folder,
)
from lm.ingest.sources.builtin import PythonManual, python_modules
from lm.ingest.sources.files import Files
from lm.ingest.sources.hub import HubDataset, unpinned
from lm.ingest.sources.pairs import AlignedFiles
from lm.ingest.sources.row_source import PluggedSource, RowSource
from lm.network.bucket_copies import copy_of_files
from lm.network.buckets import Bucket, is_bucket
from lm.network.downloads import NotDownloaded, download, even_in_a_dry_run
from lm.network.storage import Outage
from lm.registry import Registry
from lm.runtime.progress import Activity
from lm.tokenizer.base import FILE_NAME as TOKENIZER_FILE

Found = TextSource | list[Path] | Path  # text, files of tokens, or a store's folder
Opener = Callable[[str, Sequence[str], Listener], list[Found]]  # It takes what `resolve` does.
_PREFIX = re.compile(r"([a-z][a-z0-9_]+):")  # One letter would be a drive, on Windows.


def prefix_of(source: str) -> str:
    found = _PREFIX.match(source)
    return found[1] if found else ""


def _builtin(source: str, exclude: Sequence[str], listener: Listener) -> list[Found]:
    if source == "builtin:python":
        return [PythonManual(), Files(python_modules(), exclude)]
    return _local(source, exclude, listener)


def _on_the_hub(source: str, exclude: Sequence[str], listener: Listener) -> list[Found]:
    return [HubDataset.named(source)]


def _on_the_web(source: str, exclude: Sequence[str], listener: Listener) -> list[Found]:
    is_an_address = re.match(r"https?://", source)
    return _local(str(download(source)) if is_an_address else source, exclude, listener)


def _in_a_bucket(source: str, exclude: Sequence[str], listener: Listener) -> list[Found]:
    if not is_bucket(source):
        return _local(source, exclude, listener)
    # Settings take the ? of a glob for the start of a query, which may be a secret.
    address = Bucket.at(with_secrets(source) or source)
    folder, pattern = before_wildcard(address)
    try:
        listed = folder.listing()
    except (Outage, NotDownloaded) as error:
        if (copy := last_copy_of_store(address)) is None:
            raise
        if isinstance(error, Outage):
            log.warning("Warning: %s Going on with the copy in %s.", error, copy)
        return [copy]
    is_named, everything = "" in listed, listed
    if pattern and pattern in listed:  # A name such as x[1].txt is a file before it is a pattern.
        listed, is_named = {pattern: listed[pattern]}, True
    elif is_named:
        folder, listed = folder.parent, {folder.name: listed[""]}
    elif holds_store(listed) and not pattern:
        return [copy_of_store(folder)]
    else:
        listed = matching(listed, pattern)
    if not listed:
        raise _no_match(source)
    if "config.json" in listed and TOKENIZER_FILE in listed:
        raise UserError(f"{source} is a run, and a SOURCE in a bucket is text or a token store.")
    if pattern and any(name.rpartition("/")[2] == MANIFEST for name in listed):
        raise UserError(f"{source} matches a token store. Name each store by its own address.")
    if _are_token_files(listed):  # Those are read where they lie, so they must be on a disk.
        copy = copy_of_files(folder, {n: file for n, file in listed.items() if "/" not in n})
        return _local(str(copy / next(iter(listed)) if is_named else copy), exclude, listener)
    beside = [] if is_named else [name for name in everything if tells_of_its_folder(name)]
    return [
        BucketFiles([source], exclude, named=is_named, folder=folder, listed=listed, beside=beside)
    ]


def store_in_a_bucket(source: Name) -> Store | None:
    """For a plan, which needs a store's size and vocabulary. Its tokens cannot be read."""
    if not (isinstance(source, str) and is_bucket(source)):
        return None
    folder, pattern = before_wildcard(Bucket.at(with_secrets(source) or source))
    with even_in_a_dry_run():
        if not pattern and (found := described_store(folder)):
            return found[0]
        if not matching(folder.listing(), pattern):
            raise _no_match(source)
    return None


def _are_token_files(names: Collection[str]) -> bool:
    tokens = [name for name in names if "/" not in name and token_files.is_named_as_tokens(name)]
    return "train.bin" in tokens or 2 * len(tokens) > len(names)


SOURCES = Registry[Opener](
    "source",
    "data.sources",
    {
        "builtin": _builtin,
        "hf": _on_the_hub,
        "http": _on_the_web,
        "https": _on_the_web,
        "s3": _in_a_bucket,
        "gs": _in_a_bucket,
    },
    names_in=lambda settings: map(prefix_of, (*settings["data.sources"], *settings["data.val"])),
)


def register_source(prefix: str, kind: type[RowSource]) -> None:
    def open_source(source: str, exclude: Sequence[str], listener: Listener) -> list[Found]:
        whole = with_secrets(source)  # Settings hold an address without its password.
        if whole is None:
            raise UserError(f"The secrets of {source} were not stored. Give its whole address.")
        address = whole.removeprefix(f"{prefix}:")
        return [PluggedSource(source, kind(address), SOURCES.code_of(prefix))]

    SOURCES.register(prefix, open_source)


def resolve(source: Name, exclude: Sequence[str], listener: Listener) -> list[Found]:
    if isinstance(source, tuple):
        return [AlignedFiles((_one_file(source[0]), _one_file(source[1])))]
    if (prefix := prefix_of(source)) in SOURCES:
        return SOURCES[prefix](source, exclude, listener)
    if re.match(r"\w+://", source):
        raise UserError(
            f"lm cannot read {source}. Copy or mount it, and give the local path. If a plug-in "
            "reads it, name that with --plugin."
        )
    return _local(os.path.expanduser(source), exclude, listener)


def _one_file(name: str) -> Path:
    if is_bucket(name):
        raise UserError(f"Pairs come from two files on a disk or on the web. Copy {name} first.")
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
            raise _no_match(path)
        base = os.path.dirname(re.split(r"[*?[]", path)[0])
        files = Files(matches, exclude, glob_base=base)
    if all(token_files.has_token_suffix(Path(root)) for root in files.roots):
        return tokens_among(files)
    if all(is_store(Path(root)) for root in files.roots):
        return [Path(root) for root in files.roots]
    return [files]


def _no_match(path: str) -> UserError:
    problem = f"No file or folder matches {path or 'an empty name'}"
    prefix = prefix_of(path)
    if not prefix or prefix in SOURCES:
        return UserError(f"{problem}.")
    return UserError(
        f"{problem}, and no source has the prefix {prefix}. If a plug-in adds it, name that with "
        "--plugin."
    )


def short_name(source: str) -> str:
    """A name for a run folder, such as `notes` for `~/notes/*.md`."""
    if re.match(r"https?://", source):
        parts = urlsplit(source).path.split("/")
    elif prefix_of(source) in SOURCES:
        parts = re.split(r"[:@#]", source)[1].split("/")
    else:
        parts = list(full_path(source).parts)
    stems = [part.split(".")[0] for part in parts if "*" not in part and "?" not in part]
    telling = [stem for stem in stems if stem not in ("", os.sep, "input", "train")]
    return re.sub(r"[^\w-]+", "-", telling[-1]).strip("-") if telling else "data"
