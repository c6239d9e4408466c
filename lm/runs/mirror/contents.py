"""What a mirror holds. A checkpoint there counts once it has its manifest, which comes last."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from lm.errors import UserError
from lm.network.storage import Listed, Storage
from lm.records import NewerFormat, read_record
from lm.runs import kept
from lm.runs.checkpoints.manifest import MANIFEST
from lm.runs.folder import RunFolder
from lm.runs.record import FORMAT_VERSION, Best
from lm.tokenizer.base import FILE_NAME as TOKENIZER_FILE

SETTINGS, BEST, OUTCOME = "config.json", "best.json", "outcome.json"
LOGS = ("metrics.jsonl", "samples.jsonl", "layers.jsonl")
WRITER = "lm-mirror.json"  # It names the command that may write there.


def checkpoint_folder(step: int) -> str:
    return f"checkpoints/{step}"


def is_of_the_base(name: str) -> bool:
    """Of the run's copy of the model that LoRA adapts."""
    return name.startswith(f"{kept.BASE}/")


@dataclass(frozen=True)
class MirrorContents:
    storage: Storage
    files: Mapping[str, Listed]

    @staticmethod
    def of(storage: Storage) -> "MirrorContents":
        return MirrorContents(storage, storage.listing())

    @property
    def has_run(self) -> bool:
        return SETTINGS in self.files

    @cached_property
    def by_step(self) -> dict[int, dict[str, Listed]]:
        """The files of each checkpoint, whole or not, by their names in its folder."""
        found: dict[int, dict[str, Listed]] = defaultdict(dict)
        for name, file in self.files.items():
            if named := re.fullmatch(r"checkpoints/(0|[1-9][0-9]*)/(.+)", name):
                found[int(named[1])][named[2]] = file
        return dict(found)

    @property
    def steps(self) -> list[int]:
        return sorted(step for step, files in self.by_step.items() if MANIFEST in files)

    def check_is_free_or_a_run(self) -> None:
        if not self.has_run and self.files.keys() - {TOKENIZER_FILE, WRITER}:
            raise UserError(f"{self.storage} is not empty and is no run. Choose another --mirror.")

    @contextmanager
    def run(self) -> Iterator[RunFolder]:
        """A folder that has only its settings and its tokenizer."""
        with tempfile.TemporaryDirectory() as folder:
            for name in (SETTINGS, TOKENIZER_FILE):
                self.storage.download(name, Path(folder, name))
            try:
                yield RunFolder(Path(folder))
            except UserError as error:
                error.args = (str(error).replace(folder, str(self.storage)),)
                raise

    def run_id(self) -> str:
        with self.run() as run:
            return run.record().id

    def best(self) -> Best | None:
        if BEST not in self.files:
            return None
        with self.storage.reading(BEST) as path:
            try:
                best = read_record(path, Best, FORMAT_VERSION)
            except NewerFormat:
                raise
            except UserError:  # A resumed run finds its best step in its metrics.
                return None
        return best if best.step in self.steps else None


def of_another_run(mirror: Storage, run: RunFolder) -> UserError:
    return UserError(
        f"{mirror} is the mirror of another run than {run.path}. Choose another --mirror, or to "
        "resume the run that is there, a new --out."
    )
