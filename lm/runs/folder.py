"""A run folder: its settings, tokenizer, checkpoints and metrics."""

import os
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar

from lm import upgrades
from lm.config.schema import Config, Request
from lm.config.toml import dotted
from lm.data.template import Template
from lm.errors import UserError, log
from lm.files import check_lock, read_json, write_json
from lm.records import NewerFormat, check_version, read_record, validated
from lm.registry import plugins_needed, require_plugins, warn_of_edits
from lm.runs import identity, outcome
from lm.runs.checkpoints.folder import AnotherModel, Checkpoints
from lm.runs.checkpoints.load import Loaded
from lm.runs.checkpoints.manifest import Identity, Manifest, UnusableCheckpoint
from lm.runs.metrics import read_metrics
from lm.runs.outcome import RunOutcome
from lm.runs.placement import Placement
from lm.runs.probes import Probes, model_probes
from lm.runs.record import FORMAT_VERSION, Base, Best, Corpus, Parent, RunRecord, Start, StoredProbe
from lm.tokenizer.base import FILE_NAME as TOKENIZER_FILE
from lm.tokenizer.base import Tokenizer
from lm.tokenizer.stored import load_tokenizer

T = TypeVar("T")
WHOLE_STATE = ("parameters", "optimizer")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def settings(self) -> Path:
        return self.path / "config.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def samples(self) -> Path:
        return self.path / "samples.jsonl"

    @property
    def layers(self) -> Path:
        return self.path / "layers.jsonl"

    @property
    def outcome_file(self) -> Path:
        return self.path / "outcome.json"

    def exists(self) -> bool:
        return (self.path / TOKENIZER_FILE).exists() and self.settings.exists()

    def has_begun(self) -> bool:
        """Whether it holds anything that a new run in its place would destroy."""
        logs = (path.stat().st_size for path in (self.metrics, self.samples) if path.exists())
        return self.exists() and bool(
            any(logs) or self.checkpoints().listed() or self.record().has_saved
        )

    def check_writable(self) -> None:
        """Refuses a folder that holds something else, before anything is put in it."""
        if os.path.lexists(self.path) and not self.path.is_dir():
            raise UserError(
                f"{self.path} is a file, or a link to nothing. Choose a folder for --out."
            )
        names = os.listdir(self.path) if self.path.exists() else []
        others = {name for name in names if not name.startswith(".")} - {TOKENIZER_FILE}
        # A log that the shell is writing there is no reason to refuse.
        if not self.exists() and any(not name.endswith((".log", ".out")) for name in others):
            raise UserError(f"{self.path} is not empty and is no run. Choose another --out.")
        if "checkpoints" in names and not (folder := self.path / "checkpoints").is_dir():
            raise UserError(f"{folder} is a file, or a link to nothing. Is its disk mounted?")

    def create(
        self,
        config: Config,
        tokenizer: Tokenizer,
        corpus: Corpus,
        request: Request | None = None,
        parent: Parent | None = None,
        base: Base | None = None,
        earlier: Sequence[Corpus] = (),
        sampling: Mapping[str, Any] | None = None,
        init_weights: str | None = None,
    ) -> None:
        has_tokenizer = (self.path / TOKENIZER_FILE).exists() and not self.exists()
        if has_tokenizer and load_tokenizer(self.path) != tokenizer:
            raise UserError(f"{self.path} holds another tokenizer. Choose another --out.")
        record = RunRecord(
            id=uuid.uuid4().hex,
            tokenizer=tokenizer.fingerprint,
            parent=parent,
            base=base,
            init_weights=init_weights,
            corpus=corpus,
            earlier=list(earlier),
            plugins=plugins_needed(config),
            sampling=dict(sampling or {}),
            request=request or Request(upgrades.UNKNOWN_PRESET, ()),
        )
        tokenizer.save(self.path)
        self._write(config, record)

    def record_launch(
        self,
        config: Config,
        corpus: Corpus,
        request: Request,
        start: Start,
        probes: dict[str, StoredProbe],
    ) -> None:
        """Records the command that trains it from a step on."""
        check_lock(self.outcome_file)
        self.outcome_file.unlink(missing_ok=True)
        record = self.record()
        starts = [*(old for old in record.starts if old["step"] < start["step"]), start]
        changes: dict[str, Any] = {"corpus": corpus, "starts": starts, "request": request}
        # Each keeps the hash that the run began with, so that an edit is never forgotten.
        first = {(each.kind, each.name): each for each in record.plugins}
        needed = plugins_needed(config)
        changes["plugins"] = [first.get((each.kind, each.name), each) for each in needed]
        changes["probes"] = probes
        changes["id_since"] = min(record.id_since, start["step"])  # Later ones will name the run.
        self._write(config, record.model_copy(update=changes))

    def mark_saved(self) -> None:
        if not (record := self.record()).has_saved:
            self._write(self.config(), record.model_copy(update={"has_saved": True}))

    def _write(self, config: Config, record: RunRecord) -> None:
        request = {"request": record.request._asdict()}
        first = {"format_version": FORMAT_VERSION, "id": record.id}
        write_json(self.settings, first | config.model_dump() | record.model_dump() | request)

    def _read(self) -> upgrades.Json:
        stored = check_version(read_json(self.settings), FORMAT_VERSION, self.settings)
        return upgrades.run(stored, self._tokenizer_fingerprint)

    def _tokenizer_fingerprint(self) -> str:
        return _fingerprint(self.path.absolute(), (self.path / TOKENIZER_FILE).stat().st_mtime_ns)

    def record(self) -> RunRecord:
        return validated(self._read(), RunRecord, self.settings)

    def config(self, sections: Collection[str] = Config.model_fields) -> Config:
        stored = self._read()
        settings = dotted({name: stored.get(name, {}) for name in sections})
        return Config().changed(settings, str(self.settings))

    def tokenizer(self) -> Tokenizer:
        tokenizer, known = load_tokenizer(self.path), self.record().tokenizer
        if tokenizer.fingerprint != known:
            raise UserError(
                f"{self.path / TOKENIZER_FILE} is not the tokenizer that {self.settings} names. "
                "Put the run's own back; its token store has a copy."
            )
        return tokenizer

    def require_plugins(self, prefix: str = "") -> None:
        """All that it needs, or those that are chosen by settings whose names start so."""
        record = self.record()
        needed = record.plugins_for(prefix)
        require_plugins(self.path, needed)
        layers = [each for each in needed if each.setting.startswith("model.")]
        # The probe of an objective or an optimizer tries only a few of the cases that a run meets.
        probed = [each for each in layers if each.setting in record.probes]
        warn_of_edits(self.path, (each for each in needed if each not in probed))
        if layers and not record.base and (steps := self.steps()):
            manifest = self.checkpoints().manifest(steps[-1])
            identity.check_plugins_parameters(self.path, manifest, self.config().model)

    def check_probes(self, probes: Probes) -> None:
        """Refuses a plug-in that no longer computes what it did when the run was last trained."""
        stored = self.record().probes
        for name, probe in probes.items():
            if name in stored and not probe.matches(stored[name]):
                raise identity.edited_plugin(self.path, name, self.config())

    def template(self) -> Template | None:
        """If it was trained on examples."""
        return self.record().corpus.get("template")

    def identity_at(self, step: int) -> Identity:
        record, model = self.record(), self.config().model
        base = record.base.fingerprint if record.base else None
        return Identity(
            run=record.id, step=step, model=model, tokenizer=record.tokenizer, base=base
        )

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / str(step)

    def checkpoints(self) -> Checkpoints:
        record = cache(self.record)
        config = cache(partial(self.config, ["model", "train", "checkpoint"]))

        def check(step: int, manifest: Manifest) -> None:
            identity.check_identity(self.checkpoint(step), manifest, record(), config())

        return Checkpoints(self.path / "checkpoints", check)

    def steps(self) -> list[int]:
        """Of its own checkpoints."""
        return self.checkpoints().own()

    def last_logged(self) -> int:
        return max((row["step"] for row in read_metrics(self.metrics, quiet=True)), default=0)

    def load_newest(
        self, groups: Sequence[str] = WHOLE_STATE, placement: Placement | None = None
    ) -> tuple[int, Loaded]:
        return self.checkpoints().load_newest(groups, placement)

    def load_parameters(
        self, step: int | None = None, placement: Placement | None = None
    ) -> tuple[int, dict[str, Any]]:
        """By default those of the checkpoint that the run stands for."""
        if self.record().plugins_for("model."):
            self.check_probes(model_probes(self.config().model))
        load = partial(self.checkpoints().load, groups=["parameters"], placement=placement)
        step, groups = self.read_checkpoint(step, load)
        return step, groups["parameters"]

    def read_checkpoint(self, step: int | None, read: Callable[[int], T]) -> tuple[int, T]:
        """By default the newest that `read` can use, or after early stopping, the best."""
        if step is not None:
            return step, read(step)
        checkpoints = self.checkpoints()
        if listed := checkpoints.listed():
            self._refuse_another_model(listed[-1])
        best = self.best()
        if best and best.stopped_at == max(self.steps(), default=-1):
            try:
                return best.step, read(best.step)
            except UnusableCheckpoint as error:
                log.warning("%s Passing over it.", error)
        return checkpoints.read_newest(read)

    def _refuse_another_model(self, newest: int) -> None:
        """It is then unclear which model the folder stands for."""
        try:
            self.checkpoints().manifest(newest)
        except AnotherModel as error:
            steps = self.steps()
            own = f", or name {self.checkpoint(steps[-1])}" if steps else ""
            raise UserError(f"{error} Move it away{own}.") from None
        except UnusableCheckpoint:
            return

    def best(self) -> Best | None:
        if not (path := self.path / "best.json").exists():
            return None
        best = read_record(path, Best, FORMAT_VERSION)
        return best if best.step in self.steps() else None

    def mark_best(self, best: Best) -> None:
        write_json(self.path / "best.json", {"format_version": FORMAT_VERSION, **best.model_dump()})

    def outcome(self) -> RunOutcome | None:
        """None until the run has ended, and again once it is trained further."""
        if not self.outcome_file.exists():
            return None
        try:
            return read_record(self.outcome_file, RunOutcome, outcome.FORMAT_VERSION)
        except NewerFormat:
            raise
        except UserError as error:
            raise UserError(f"{error} Delete it, and repeat the run's command.") from None

    def mark_ended(self, how: RunOutcome) -> None:
        write_json(self.outcome_file, how.model_dump())


@lru_cache(maxsize=64)
def _fingerprint(folder: Path, modified: int) -> str:
    """A run's record is read many times, and a large tokenizer is slow to open."""
    return load_tokenizer(folder).fingerprint
