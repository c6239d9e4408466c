"""What may differ between a run and the command that continues it."""

import platform
import shlex
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from lm.config import Config
from lm.data.store import Store, open_store
from lm.errors import UserError, log
from lm.training.layout import Layout

_FIXED = (
    *("model.", "optimizer.", "data.tokenizer"),
    *("train.seed", "train.batch_size", "train.sequence_length"),
)


def corpus_record(store: Store) -> dict[str, Any]:
    return {
        "fingerprint": store.fingerprint,
        "train_tokens": len(store.train),
        "validation_tokens": len(store.validation),
        "store": str(store.folder),
        "sources": list(store.sources),
    }


def start_record(step: int, layout: Layout) -> dict[str, Any]:
    """What someone who wants the same numbers again would need to know."""
    versions = {"python": platform.python_version()}
    for package in ("jaxlm", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy"):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return {
        "step": step,
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": versions,
        "devices": [device.device_kind for device in layout.devices],
        "hosts": layout.hosts,
        "precision": str(layout.dtype),
        "microbatches": layout.microbatches,
        "attention": layout.attention,
    }


def forbidden_changes(before: Config, now: Config) -> list[str]:
    old, new = before.flat(), now.flat()
    new["model.vocab_size"] = new["model.vocab_size"] or old["model.vocab_size"]  # not known yet
    return [
        f"{key} was {old[key]} and is now {new[key]}"
        for key in old
        if key.startswith(_FIXED) and old[key] != new[key]
    ]


def check_settings(folder: Path, before: Config, now: Config, saved_step: int) -> None:
    if changes := forbidden_changes(before, now):
        raise refusal(folder, "; ".join(changes))
    if now.train.steps < saved_step:
        raise refusal(folder, f"it is at step {saved_step}, beyond train.steps={now.train.steps}")


def note_new_length(before: Config, now: Config) -> None:
    if now.train.steps != before.train.steps:
        log.info(
            "train.steps was %d and is now %d. The run goes on under the recomputed schedule.",
            before.train.steps,
            now.train.steps,
        )


def check_corpus(folder: Path, before: Mapping[str, Any], store: Store) -> None:
    now = corpus_record(store)
    if any(before.get(key) != now[key] for key in now.keys() - {"store", "sources"}):
        raise corpus_refusal(
            folder,
            before,
            f"its corpus had {before.get('train_tokens', 0):,} training tokens "
            f"({before.get('fingerprint', ''):.8}), and this one has {len(store.train):,} "
            f"({store.fingerprint:.8})",
        )


def corpus_refusal(folder: Path, before: Mapping[str, Any], difference: str) -> UserError:
    """One edited note must not strand a run, whose tokens are most likely still in the cache."""
    error, old = refusal(folder, difference), Path(before.get("store", folder))
    with suppress(UserError):
        if open_store(old).fingerprint == before.get("fingerprint"):
            return UserError(
                f"{error} To go on with the old text, give --data {shlex.quote(str(old))}."
            )
    return error


def refusal(folder: Path, difference: str) -> UserError:
    return UserError(
        f"{folder} holds a different run: {difference}. Undo that to resume it, or start a new run "
        "with another --out."
    )
