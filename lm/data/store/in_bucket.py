"""A token store in a bucket. It has the files of one on a disk, and is read from a local copy."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lm import upgrades
from lm.data.store.destination import SHARD, another_store
from lm.data.store.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    WORK_FOLDER,
    DamagedStore,
    Store,
    open_store,
)
from lm.data.store.schema import StoredFile, StoreManifest
from lm.errors import UserError, log
from lm.files import cache_folder, digest, read_json, replacing, write_bytes, write_json, write_text
from lm.ingest.checksums import sha256
from lm.locks import locked
from lm.network.buckets import Bucket, is_bucket
from lm.network.storage import Absent, Listed, Storage, transfer_each
from lm.records import NewerFormat, read_record
from lm.runtime.progress import Activity
from lm.tokenizer.base import FILE_NAME as TOKENIZER_FILE

_SPANS = ("train", "validation", "train_marks", "validation_marks")
_MEND = "Repeat the `lm prepare` command that made it, with --overwrite."


def holds_store(listing: Mapping[str, Listed]) -> bool:
    """Finished or not."""
    return any(name == MANIFEST or name.startswith(f"{WORK_FOLDER}/") for name in listing)


def check_bucket(bucket: Bucket) -> None:
    """Refuses a place that holds something else."""
    listing = bucket.listing()
    is_ours = all(name == TOKENIZER_FILE or SHARD.fullmatch(name) for name in listing)
    if not (is_ours or holds_store(listing)):
        raise UserError(f"{bucket} exists and is no token store. Choose a new or empty folder.")


def open_or_upload(bucket: Bucket, key: str, build: Callable[[], Store], overwrite: bool) -> Store:
    """`build` makes it on this machine. If the bucket has it already, its shards are not copied."""
    old = described_store(bucket)
    if old and old[0].key != key and not overwrite:
        raise another_store(bucket)
    if old and old[0].key == key:
        store, files = old
        if _is_intact(bucket, files, read_all=overwrite):
            _remove_all_but(files, bucket)
            return replace(store, address=str(bucket))
    store = build()
    _upload(store, bucket, overwrite)
    return replace(store, address=str(bucket))


def copy_of_store(bucket: Bucket) -> Path:
    """The folder in the cache that has it. A copy that was interrupted goes on where it was."""
    try:
        stored = bucket.read(MANIFEST)
    except Absent:
        raise DamagedStore(
            f"The token store {bucket} is unfinished. Run the same `lm prepare` command again."
        ) from None
    manifest = _parsed(stored, bucket)
    folder = cache_folder("stores").absolute() / hashlib.sha256(stored).hexdigest()[:32]
    made_here = folder.with_name(manifest.key[:32]) if manifest.key.isalnum() else folder
    if _has(made_here, manifest):
        folder = made_here
    else:
        with locked(folder, wait=True):  # Hosts may share a cache.
            if not _has(folder, manifest):
                fetch_shards(bucket, manifest.files, folder, _MEND)
                write_bytes(folder / TOKENIZER_FILE, bucket.read(TOKENIZER_FILE))
                write_bytes(folder / MANIFEST, stored)
    write_text(_pointer(bucket), folder.name)
    return folder


def local_if_a_store(source: str) -> str:
    """The folder of its copy, if a SOURCE names a store in a bucket."""
    if is_bucket(source) and (bucket := Bucket.at(source)).read_present([MANIFEST]):
        return str(copy_of_store(bucket))
    return source


def last_copy_of_store(bucket: Bucket) -> Path | None:
    """For when the bucket cannot be asked."""
    with suppress(FileNotFoundError):
        folder = cache_folder("stores").absolute() / _pointer(bucket).read_text()
        return folder if (folder / MANIFEST).exists() else None
    return None


class DamagedShard(DamagedStore):
    def __init__(self, message: str, name: str):
        super().__init__(message)
        self.name = name


def fetch_shards(
    storage: Storage, files: Mapping[str, StoredFile], folder: Path, advice: str
) -> None:
    """Gives `folder` each of the files that it lacks, and checks them all."""

    def fetch(name: str) -> None:
        file, path = files[name], folder / name
        if not (path.exists() and sha256(path) == file.sha256):
            with replacing(path) as copy:
                with suppress(Absent):
                    storage.download(name, copy)
                if not (copy.exists() and sha256(copy) == file.sha256):
                    problem = f"{storage / name} is missing, or does not match its checksum."
                    raise DamagedShard(f"{problem} {advice}", name)
        os.utime(path, ns=(file.modified, file.modified))  # Opening it then hashes nothing.
        activity.advance(file.bytes)

    if strays := [name for name in files if not SHARD.fullmatch(name)]:
        raise UserError(
            f"The token store {storage} refers to {strays[0]}, which is none of its own shards. "
            "Put a store in a bucket with `lm prepare STORE --out ADDRESS`."
        )
    needed = sum(file.bytes for name, file in files.items() if not (folder / name).exists())
    if needed > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"A copy of {storage} needs {needed / 1e9:,.1f} GB in {folder.parent}, which has "
            f"{free / 1e9:,.1f} GB free. Set LM_CACHE to a folder on a larger disk."
        )
    total = sum(file.bytes for file in files.values())
    with Activity(f"reading the shards in {storage}", total) as activity:
        transfer_each(fetch, list(files))


def _pointer(bucket: Bucket) -> Path:
    return cache_folder("buckets") / f"store-{digest(str(bucket))[:32]}"


def _has(folder: Path, manifest: StoreManifest) -> bool:
    with suppress(DamagedStore):
        return open_store(folder).fingerprint == manifest.fingerprint
    return False


def _parsed(stored: bytes, bucket: Bucket) -> StoreManifest:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, MANIFEST)).write_bytes(stored)
        try:
            return read_record(path, StoreManifest, FORMAT_VERSION, upgrades.store)
        except UserError as error:
            message = str(error).replace(folder, str(bucket))
            if isinstance(error, NewerFormat):
                raise NewerFormat(message) from None
            raise DamagedStore(f"{message} {_MEND}") from None


def described_store(bucket: Bucket) -> tuple[Store, dict[str, StoredFile]] | None:
    """The finished store that is there, whose tokens cannot be read, and its files."""
    found = bucket.read_present([MANIFEST, TOKENIZER_FILE])
    if MANIFEST not in found:
        return None
    with suppress(DamagedStore), tempfile.TemporaryDirectory() as folder:
        files = _parsed(found[MANIFEST], bucket).files
        for name, data in found.items():
            Path(folder, name).write_bytes(data)
        return open_store(Path(folder), verify=False), files
    return None


def _is_intact(bucket: Bucket, files: Mapping[str, StoredFile], read_all: bool) -> bool:
    """Shards that fail their checksums are removed, so that they are uploaded again."""

    def check(name: str) -> None:
        with suppress(Absent), bucket.reading(name) as path:
            if sha256(path) != files[name].sha256:
                bucket.remove([name])
        activity.advance(files[name].bytes)

    if read_all:
        with Activity(f"checking {bucket}", sum(f.bytes for f in files.values())) as activity:
            transfer_each(check, list(files))
    return not _lacking(bucket, files)


def _lacking(bucket: Bucket, files: Mapping[str, StoredFile]) -> list[str]:
    """A shard's name says what it holds, so one of the right size need not be sent again."""
    sizes = {name: listed.size for name, listed in bucket.listing().items()}
    return [name for name, file in files.items() if sizes.get(name) != file.bytes]


def _upload(store: Store, bucket: Bucket, overwrite: bool) -> None:
    manifest = read_json(store.folder / MANIFEST)
    # Files that it refers to elsewhere become shards of its own.
    names = {
        name: name if SHARD.fullmatch(name) else f"{store.key[:8]}-d-{number:05d}.tokens"
        for number, name in enumerate(manifest["files"])
    }
    paths = {new: store.folder / name for name, new in names.items()}
    manifest["files"] = {names[name]: file for name, file in manifest["files"].items()}
    for span in (span for side in _SPANS for span in manifest[side]):
        span["file"] = names[span["file"]]
    files = {name: StoredFile(**file) for name, file in manifest["files"].items()}

    def upload(name: str) -> None:
        if paths[name].stat().st_size != files[name].bytes:
            raise UserError(f"{paths[name]} has changed. Repeat the command.")
        bucket.upload(paths[name], name)
        activity.advance(files[name].bytes)

    # A bucket has no lock. Another command may finish meanwhile, and remove what has been sent.
    while True:
        old = described_store(bucket)
        is_replacing = old is not None and old[0].key != store.key
        if is_replacing and not overwrite:
            raise another_store(bucket)
        if old and not is_replacing and not _lacking(bucket, old[1]):
            _remove_all_but(old[1], bucket)
            return
        if not (lacking := _lacking(bucket, files)):
            break
        with Activity(f"uploading to {bucket}", sum(files[n].bytes for n in lacking)) as activity:
            transfer_each(upload, lacking)
    bucket.upload(store.folder / TOKENIZER_FILE, TOKENIZER_FILE)
    with bucket.writing(MANIFEST) as path:
        write_json(path, manifest)
    _remove_all_but(files, bucket)
    if is_replacing:
        log.info("Replaced the store that was in %s.", bucket)


def _remove_all_but(files: Mapping[str, StoredFile], bucket: Bucket) -> None:
    """What is left of the work, and the shards of any other store."""
    bucket.remove(
        name
        for name in bucket.listing()
        if name.startswith(f"{WORK_FOLDER}/") or (SHARD.fullmatch(name) and name not in files)
    )
