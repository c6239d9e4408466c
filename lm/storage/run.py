"""A run folder: its settings, tokenizer, checkpoints and metrics."""

import os
import shutil
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lm.config import Config, Request, dotted
from lm.errors import UserError, log
from lm.files import read_versioned, write_json
from lm.storage.checkpoints import Arrays, DamagedCheckpoint, load_checkpoint, save_checkpoint
from lm.tokenizer.core import FILE_NAME as TOKENIZER_FILE
from lm.tokenizer.core import Tokenizer

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Best:
    """The checkpoint with the lowest validation loss so far."""

    step: int
    val_loss: float
    stopped_at: int | None = None  # where the run stopped early, having found none better


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def samples(self) -> Path:
        return self.path / "samples.jsonl"

    def exists(self) -> bool:
        return (self.path / TOKENIZER_FILE).exists() and (self.path / "config.json").exists()

    def check_writable(self) -> None:
        """Refuses a folder that holds something else, before anything is put in it."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file. Choose a folder for --out.")
        names = os.listdir(self.path) if self.path.exists() else []
        others = {name for name in names if not name.startswith(".")} - {TOKENIZER_FILE}
        # A log that the shell is writing there is no reason to refuse.
        if not self.exists() and any(not name.endswith((".log", ".out")) for name in others):
            raise UserError(f"{self.path} is not empty and is no run. Choose another --out.")

    def write(
        self,
        config: Config,
        tokenizer: Tokenizer,
        corpus: Mapping[str, Any],
        start: Mapping[str, Any] | None = None,
        request: Request | None = None,
    ) -> None:
        """`start` says where and how training goes on from a step, and joins the earlier ones."""
        starts = self.starts() if self.steps() else []
        if start:
            starts = [*(old for old in starts if old["step"] < start["step"]), dict(start)]
        tokenizer.save(self.path)
        record = {"format_version": FORMAT_VERSION, **config.model_dump(), "corpus": corpus}
        record |= {"starts": starts, "request": request and request._asdict()}
        write_json(self.path / "config.json", record)

    def request(self) -> Request | None:
        """Runs of releases 0.1 and 0.2 have none."""
        found = read_versioned(self.path / "config.json", FORMAT_VERSION).get("request")
        return Request(found.get("preset"), tuple(found.get("keys", ()))) if found else None

    def starts(self) -> list[dict[str, Any]]:
        return list(read_versioned(self.path / "config.json", FORMAT_VERSION).get("starts", []))

    def read(self) -> tuple[Config, dict[str, Any]]:
        """The settings, and what identifies the corpus."""
        path = self.path / "config.json"
        record = read_versioned(path, FORMAT_VERSION)
        sections = {name: record.get(name, {}) for name in Config.model_fields}
        return Config().changed(dotted(sections), str(path)), record.get("corpus", {})

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / str(step)

    def steps(self) -> list[int]:
        folder = self.path / "checkpoints"
        names = os.listdir(folder) if folder.is_dir() else []
        return sorted(int(name) for name in names if name.isdecimal())

    def load_newest(self, groups: Sequence[str]) -> tuple[int, dict[str, Arrays]]:
        """The newest intact checkpoint. It takes no lock, so a run in progress may prune one."""
        tried: set[int] = set()
        while untried := set(self.steps()) - tried:
            tried.add(step := max(untried))
            try:
                return step, load_checkpoint(self.checkpoint(step), groups)
            except DamagedCheckpoint as error:
                if self.checkpoint(step).exists():
                    log.warning("%s Passing over it.", error)
        if tried:
            raise UserError(f"{self.path} has no intact checkpoint. Restore one from a backup.")
        raise UserError(f"{self.path} has no checkpoint yet.")

    def load_parameters(self, step: int | None = None) -> tuple[int, Arrays]:
        """By default the newest checkpoint's, or after early stopping, the best one's."""
        if step is not None:
            return step, load_checkpoint(self.checkpoint(step), ["parameters"])["parameters"]
        best = self.best()
        if best and best.stopped_at == self.steps()[-1]:
            try:
                return self.load_parameters(best.step)
            except DamagedCheckpoint as error:
                log.warning("%s Passing over it.", error)
        newest, groups = self.load_newest(["parameters"])
        return newest, groups["parameters"]

    def best(self) -> Best | None:
        path = self.path / "best.json"
        if not path.exists():
            return None
        record = read_versioned(path, FORMAT_VERSION)
        try:
            best = Best(record["step"], record["val_loss"], record["stopped_at"])
        except KeyError as error:
            raise UserError(f"{path} is damaged: it has no {error}. Delete it.") from None
        return best if best.step in self.steps() else None

    def mark_best(self, best: Best, keep: int) -> None:
        write_json(self.path / "best.json", {"format_version": FORMAT_VERSION, **asdict(best)})
        self.prune(keep)

    def set_aside_after(self, step: int) -> None:
        """Renames later, damaged checkpoints, so that their steps can be saved again."""
        for later in self.steps():
            if later > step:
                folder = self.checkpoint(later)
                folder.rename(folder.with_name(f"{later}.damaged-{uuid.uuid4().hex[:6]}"))

    def save(self, step: int, groups: Mapping[str, Arrays], keep: int) -> None:
        save_checkpoint(self.checkpoint(step), groups)
        self.prune(keep)

    def prune(self, keep: int) -> None:
        """Keeps the newest few and the best."""
        best = self.best()
        for old in self.steps()[:-keep]:
            if not best or old != best.step:  # Renamed first, so that no reader sees half of one.
                hidden = f".{old}.unfinished-{uuid.uuid4().hex[:6]}"
                self.checkpoint(old).rename(self.checkpoint(old).with_name(hidden))
        for leftover in (self.path / "checkpoints").glob(".*.unfinished*"):
            shutil.rmtree(leftover, ignore_errors=True)
