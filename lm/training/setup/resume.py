"""What may differ between a run and the command that continues it."""

import platform
import shlex
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from lm.config.rules import Rule
from lm.config.schema import Config, Request, rule_of
from lm.data.store.manifest import Store, open_store
from lm.errors import Caution, UserError, log, tell
from lm.files import cache_folder
from lm.ingest.sources.hub import with_pins
from lm.objectives import objective_of
from lm.planning.layout import Layout
from lm.runs.folder import RunFolder
from lm.runs.record import Corpus, Start
from lm.training.schedule import build_schedule
from lm.upgrades import UNKNOWN_PRESET

# These tell presets apart, where a run of the first releases did not record its own.
_SIZES = ("model.layers", "model.width", "model.heads", "model.context")


class DifferentRun(UserError):
    """The folder holds a run that the command does not continue."""


def corpus_record(store: Store) -> Corpus:
    template: Corpus = {"template": store.template} if store.template else {}
    text: Corpus = {"text": corpus_record(store.text)} if store.text else {}
    return (
        template
        | text
        | {
            "fingerprint": store.fingerprint,
            "train_tokens": len(store.train),
            "validation_tokens": len(store.validation),
            "store": str(store.folder),
            "reader": store.reader,
            "sources": list(store.sources),
            "by_source": [
                {"name": name, "train_tokens": len(train), "validation_tokens": len(validation)}
                for name, train, validation, *_ in store.by_source()
            ],
        }
    )


def start_record(step: int, layout: Layout) -> Start:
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


def settings_to_resume(stored: Config, began: Request, asked: Config, request: Request) -> Config:
    """The run's own, with what the command itself sets. A preset's later changes stay out."""
    asked, old = with_commits_of(stored, asked), stored.flat()
    fitted = set(objective_of(asked).fitted_settings) - {*request.keys, *began.keys}
    asked = asked.changed({key: old[key] for key in fitted})
    new, changed = asked.flat(), changed_keys(stored, asked)
    if began.preset == UNKNOWN_PRESET:
        is_other_preset = not set(changed).isdisjoint(_SIZES)
    else:
        is_other_preset = began.preset != request.preset
    if is_other_preset:
        return asked

    keys = {*request.keys, *(key for key in new if rule_of(key) is Rule.PER_LAUNCH)}
    if not any(rule_of(key).is_fixed_on_resume for key in changed):
        # It is the same command, so an override that is left out is taken back.
        keys |= {key for key in began.keys if key in new and rule_of(key) is not Rule.REMEMBERED}
    if kept := [f"{key}={old.get(key)}" for key in changed if key not in keys]:
        log.info("Note: the run keeps the settings that it began with: %s.", ", ".join(kept))
    return stored.changed({key: new[key] for key in keys & new.keys()})


def with_commits_of(stored: Config, asked: Config) -> Config:
    """A data set on the hub stays at the commit that the run read."""
    data = with_pins(asked.data, [*stored.data.sources, *stored.data.val])
    return asked.model_copy(update={"data": data})


def changed_keys(before: Config, now: Config) -> list[str]:
    old, new = before.flat(), now.flat()
    new["model.vocab_size"] = new["model.vocab_size"] or old["model.vocab_size"]  # not known yet
    return [key for key in old | new if old.get(key) != new.get(key)]


def saved_step(run: RunFolder) -> int:
    """Of a run that has begun. It is 0 only if the run was stopped before its first save."""
    if steps := run.steps():
        return steps[-1]
    if run.checkpoints().listed():
        run.load_newest()  # which says what is wrong with each
    if run.record().has_saved:
        raise UserError(
            f"{run.path} was trained to step {run.last_logged()}, and its checkpoints are gone. "
            f"Put {run.path / 'checkpoints'} back, or start a new run with another --out."
        )
    return 0


def check_settings(folder: Path, before: Config, now: Config, saved_step: int) -> None:
    old, new = before.flat(), now.flat()
    of_the_task = objective_of(before).example_format.fixed_settings
    differences = [
        f"{key} was {old.get(key)} and is now {new.get(key)}"
        for key in changed_keys(before, now)
        if rule_of(key).is_fixed_on_resume or key in of_the_task
    ]
    if differences:
        raise refusal(folder, "; ".join(differences))
    if now.train.steps < saved_step:
        raise refusal(folder, f"it is at step {saved_step}, beyond train.steps={now.train.steps}")


def note_new_length(before: Config, now: Config, step: int) -> None:
    if now.train.steps != before.train.steps:
        log.info(
            "train.steps was %d and is now %d. The run goes on under the recomputed schedule.",
            before.train.steps,
            now.train.steps,
        )
        tell(rate_warnings(before, now, step))


def rate_warnings(before: Config, now: Config, step: int) -> list[str]:
    was, new = (float(build_schedule(c.optimizer, c.train.steps)(step)) for c in (before, now))
    if abs(new - was) < 0.1:
        return []
    return [
        Caution(f"the new schedule makes the rate jump from {was:.0%} of its peak to {new:.0%}.")
    ]


def with_known_names(store: Store, before: Corpus) -> Store:
    """A source's curve goes on under its first name, though its folder has moved."""
    return store.renamed([source["name"] for source in before.get("by_source", [])])


def stored_corpus(before: Corpus, folder: Path | None = None) -> Store | None:
    """A run's tokens, if they are in `folder`, or else where they were or in today's cache."""
    recorded = Path(before.get("store", ""))
    for place in [folder] if folder else [recorded, cache_folder("stores") / recorded.name]:
        with suppress(UserError):
            store = open_store(place).up_to(before.get("train_tokens"))
            if store.is_known_as(before.get("fingerprint")):
                return with_known_names(store, before)
    return None


def check_corpus(folder: Path, before: Corpus, store: Store, is_weighted: bool = False) -> None:
    if (old := before.get("template")) and store.template and old.both != store.template.both:
        raise refusal(folder, "its --prompt and --answer were {!r} and {!r}".format(*old.both))
    if not has_same_text(before, store):
        raise refusal(folder, "the plain text that is mixed with its examples has changed")
    was, now = (c.get("by_source", []) for c in (before, corpus_record(store)))
    if is_weighted and [s["train_tokens"] for s in was] != [s["train_tokens"] for s in now]:
        raise corpus_refusal(folder, before, "its sources have changed in number, order or size")
    sizes = [before.get("train_tokens"), before.get("validation_tokens")]
    if sizes != [len(store.train), len(store.validation)] or not store.is_known_as(
        before.get("fingerprint")
    ):
        raise corpus_refusal(
            folder,
            before,
            f"its corpus had {before.get('train_tokens', 0):,} training tokens "
            f"({before.get('fingerprint', ''):.8}), and this one has {len(store.train):,} "
            f"({store.fingerprint:.8})",
        )


def has_same_text(before: Corpus, store: Store) -> bool:
    """Of the plain text that is mixed with the examples, if there is any."""
    now = store.text.fingerprint if store.text else None
    return before.get("text", {}).get("fingerprint") == now


def corpus_refusal(folder: Path, before: Corpus, difference: str) -> UserError:
    """One edited note must not strand a run, whose tokens are most likely still in the cache."""
    error = refusal(folder, difference)
    if (store := stored_corpus(before)) is None:
        return error
    budget = f" --max-tokens {len(store.train)}" if store.is_truncated else ""
    old = shlex.quote(str(store.folder))
    place = " in place of the examples" if "text" in before else ""
    return DifferentRun(f"{error} To go on with the old text, give --data {old}{budget}{place}.")


def refusal(folder: Path, difference: str) -> UserError:
    return DifferentRun(
        f"{folder} holds a different run: {difference}. Undo that to resume it, or start a new run "
        "with another --out."
    )
