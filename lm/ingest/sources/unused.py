"""Refusing a pattern of --exclude that does nothing, since that is most likely a mistake."""

from collections.abc import Sequence

from lm.config.data import DataConfig
from lm.errors import UserError
from lm.ingest.sources.base import TextSource
from lm.ingest.sources.listing import excluded, exclusion
from lm.ingest.summary import Summary


def check_exclude(config: DataConfig, sources: Sequence[TextSource], listed: Summary) -> None:
    """For once every source, held-out ones too, has been walked into `listed`. Nothing is read."""
    left_out = [place for entry in listed.skipped.values() for place in entry.places]
    for pattern in config.exclude:
        # A file is listed under the first pattern that matches it, and others may match it too.
        if exclusion(pattern) in listed.skipped or any(excluded(p, [pattern]) for p in left_out):
            continue
        if not any(source.has_match(pattern) for source in sources):
            raise UserError(
                f"--exclude {pattern} matches no file or folder in the sources. Correct it, or "
                "leave it out. It may be a name, the end of a path or a whole path, with * and ?."
            )
