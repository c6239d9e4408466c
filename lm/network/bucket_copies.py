"""Keeping some of a bucket's files in the cache, for readers that need them on a disk."""

from collections.abc import Mapping
from pathlib import Path

from lm.files import cache_folder, digest, replacing
from lm.network.buckets import Bucket
from lm.network.storage import Listed, Storage, transfer_each
from lm.runtime.progress import Activity


def copy_of_files(bucket: Bucket, listed: Mapping[str, Listed]) -> Path:
    """The folder that holds these. If any of them changes, they get another."""
    folder = cache_folder("buckets").absolute() / digest([str(bucket), listed])[:32] / bucket.name
    download_missing(bucket, listed, folder)
    return folder


def download_missing(storage: Storage, listed: Mapping[str, Listed], folder: Path) -> None:
    """Each appears whole, so several commands may do this at once. The last one comes last."""

    def download(name: str) -> None:
        with replacing(folder / name) as copy:
            storage.download(name, copy)
        activity.advance(listed[name].size)

    missing = [name for name in listed if not (folder / name).exists()]
    with Activity(f"downloading {storage}", sum(listed[n].size for n in missing)) as activity:
        transfer_each(download, missing[:-1])
        transfer_each(download, missing[-1:])
