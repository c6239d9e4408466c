"""Creating a run's folder, or checking that it is the same run. The first host does this."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lm.config.schema import Config
from lm.data.store.manifest import Store
from lm.errors import UserError
from lm.exchange.models import StoredModel, find_base, find_model
from lm.files import checkpoint_parts, full_path
from lm.locks import remove_if_empty
from lm.planning.disk import check_disk
from lm.runs import kept
from lm.runs.folder import RunFolder
from lm.training.setup import branch, resume
from lm.training.setup.launch import Launch


def open_run(launch: Launch, config: Config, store: Store, last_step: int) -> None:
    """It needs the run's lock, since another command may have got here first."""
    run = launch.run
    if run.has_begun():
        step = _reopen(launch, config, store)
    else:
        _create(launch, config, store)
        step = launch.first_step
    if last_step > step:
        check_disk(config, run, step)


def _reopen(launch: Launch, config: Config, store: Store) -> int:
    run = launch.run
    if launch.fork:
        raise resume.refusal(run.path, "another command has just begun it")
    step = resume.saved_step(run)
    resume.check_settings(run.path, run.config(), config, step)
    resume.check_corpus(run.path, run.record().corpus, store, bool(config.data.weights))
    if config.lora.rank:  # An earlier release kept no copy.
        _keep_base(run, find_base(run))
    return step


def _create(launch: Launch, config: Config, store: Store) -> None:
    run, fork = launch.run, launch.fork
    parent = branch.parent_record(fork, config, launch.request, store) if fork else None
    if not launch.starting_run:
        kept.drop_start(run)  # An earlier command in this folder may have left one.
    origin, adapted = from_kept_start(launch)[0], None
    if config.lora.rank:
        adapted = find_base(fork.run) if fork else origin
    run.create(
        config,
        store.tokenizer,
        resume.corpus_record(store),
        launch.request,
        parent=parent,
        base=adapted.as_base(run.path) if adapted else None,
        earlier=launch.earlier(),
        sampling=launch.sampling(),
        init_weights=origin.as_base(run.path).fingerprint if origin else None,
    )
    _keep_base(run, adapted)


def _keep_base(run: RunFolder, base: StoredModel | None) -> None:
    """lm prunes only runs, so a model of any other kind is left where it is."""
    if base and base.run:
        kept.keep_base(run, Path(base.locate()[0]))
    else:
        kept.drop_base(run)


@contextmanager
def keeping_start(launch: Launch, source: RunFolder, is_new_folder: bool) -> Iterator[None]:
    """Keeps the checkpoint that a run starts from. A command that is refused leaves no copy."""
    run = launch.run
    try:
        if launch.fork and not run.has_begun():
            kept.keep_start(run, source, launch.fork.step, groups=None)
        elif not (run.has_begun() and (run.steps() or kept.start_of(run))):
            parts = checkpoint_parts(full_path(launch.config.train.init or ""))
            named_step = int(parts[1]) if parts and parts[0] == source.path else None
            kept.keep_start(run, source, named_step, ["parameters"])
        yield
    except (UserError, OSError):
        if not run.exists():
            kept.drop_start(run)
            if is_new_folder:
                remove_if_empty(run.path)
        raise


def from_kept_start(launch: Launch) -> tuple[StoredModel | None, branch.Fork | None]:
    """The launch's origin and fork, in the copy that no other run can prune."""
    if (copy := kept.start_of(launch.run)) is None:
        return launch.origin, launch.fork
    if launch.fork:
        return None, branch.Fork(copy.run, copy.step)
    return find_model(copy.checkpoint) if launch.origin else None, None
