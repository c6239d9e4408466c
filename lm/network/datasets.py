"""Streaming a data set from Hugging Face's hub, all of it from one commit."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from lm.errors import log
from lm.files import cache_folder, digest, write_text
from lm.network.downloads import TIMEOUT_SECONDS, NotDownloaded, require_permission
from lm.network.hub import COMMIT, Unavailable, ask
from lm.network.retries import patiently

BLOCK_BYTES = 4 << 20  # of one request. Smaller ones would soon meet the hub's limit on requests.
BLOCKS_KEPT = 32  # Each column of a large row group is read from a block of its own.
ROWS_AT_ONCE = 256


def commit_of(name: str, revision: str | None, advice: str) -> str:
    """What a branch or a tag points to. With no hub, it is what it pointed to when last asked."""
    from huggingface_hub import HfApi

    if revision and COMMIT.fullmatch(revision):
        return revision
    last_seen = cache_folder("commits") / digest([name, revision or "main"])[:32]
    request = partial(HfApi().dataset_info, name, revision=revision, timeout=TIMEOUT_SECONDS)
    try:
        require_permission(f"The data set {name}")
        commit = str(ask(request, f"the data set {name}", advice).sha)
    except (Unavailable, NotDownloaded):
        if not last_seen.exists():
            raise
        commit = last_seen.read_text("ascii")
        log.info("Note: without the hub, %s stays at commit %.8s.", name, commit)
        return commit
    with suppress(OSError):
        write_text(last_seen, commit)
    return commit


def stream_dataset(
    name: str, config: str | None, split: str, advice: str, revision: str | None = None
) -> Any:
    """One split as a `datasets.IterableDataset`. `name` may also be a local folder."""
    from huggingface_hub import HfApi

    what = f"the data set {name}"
    commit = None
    if not Path(name).is_dir():
        require_permission(f"The data set {name}")
        # Asked even about a commit, since `datasets` would retry a dead hub at length.
        request = partial(HfApi().dataset_info, name, revision=revision, timeout=TIMEOUT_SECONDS)
        commit = ask(request, what, advice).sha
    return ask(partial(_open, name, config, split, commit), what, advice)


def _open(name: str, config: str | None, split: str, commit: str | None) -> Any:
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # It would call a second host.
    import datasets

    # Each of its tries is already several by the hub's client. Its own defaults take 20 minutes.
    datasets.config.STREAMING_READ_MAX_RETRIES = 3
    datasets.config.STREAMING_READ_RATE_LIMIT_RETRY_INTERVAL = 5
    datasets.config.STREAMING_READ_SERVER_UNAVAILABLE_RETRY_INTERVAL = 5
    builder = datasets.load_dataset_builder(name, config, revision=commit)
    if builder.name == "cache":  # After any error, `datasets` offers a copy of whatever commit.
        raise Unavailable(f"The hub did not give commit {commit} of {name}. Try again later.")
    if builder.name == "parquet":
        builder._generate_tables = partial(_parquet_tables, builder)
        builder.SLEEP_ON_THREADS_SHUTDOWNS = False
    return builder.as_streaming_dataset(split)


def _parquet_tables(builder: Any, files: Sequence[str], **_: object) -> Iterator[tuple[Any, Any]]:
    """Reads on this thread, and only as rows are asked for.

    `datasets` uses Arrow's scanner, whose threads fetch the whole file ahead of the reader, and
    abort the process if they are still at it when Python exits.
    """
    import fsspec
    import pyarrow
    from datasets.builder import Key
    from pyarrow import parquet

    # The data set's card may choose columns, and filter rows.
    columns = builder.config.columns
    filters = builder.config.filters
    blocks = {"cache_type": "blockcache", "cache_options": {"maxblocks": BLOCKS_KEPT}}
    for file_number, address in enumerate(files):
        disk, path = fsspec.url_to_fs(str(address))
        with patiently(
            partial(disk.open, path, block_size=BLOCK_BYTES, **blocks), "The hub"
        ) as file:
            reader = parquet.ParquetFile(file, pre_buffer=False, buffer_size=1 << 16)
            read = None if filters else columns
            batches = reader.iter_batches(ROWS_AT_ONCE, columns=read, use_threads=False)
            for batch_number, batch in enumerate(batches):
                table = pyarrow.Table.from_batches([batch])
                if filters:
                    table = table.filter(parquet.filters_to_expression(filters))
                    table = table.select(columns or table.column_names)
                yield Key(file_number, batch_number), builder._cast_table(table)
