"""Copies of the metrics for TensorBoard and Weights & Biases, which are optional extras."""

import re
import uuid
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from importlib.util import find_spec
from typing import Any

from lm.config.portable import portable_names, portable_settings
from lm.config.schema import Config
from lm.errors import UserError, escape, log
from lm.files import write_text
from lm.runs.folder import RunFolder

Tracker = Callable[[int, Mapping[str, Any]], None]


def check_trackers(config: Config) -> None:
    for extra, module in (("tensorboard", "tensorboardX"), ("wandb", "wandb")):
        if getattr(config.log, extra) and not find_spec(module):
            raise UserError(
                f"log.{extra} needs an extra: make install EXTRAS={extra}, or pip install {module}."
            )


def check_login(config: Config) -> None:
    """Now, and not once the corpus has been tokenized."""
    if config.log.wandb:
        import wandb

        try:
            is_online = wandb.setup().settings.mode in ("online", "shared")
            if is_online and wandb.run is None and not wandb.login():
                raise wandb.Error("no key was given")
        except wandb.Error as error:
            raise UserError(
                f"Weights & Biases has no login ({error}). Run `wandb login`, or set "
                "WANDB_MODE=offline."
            ) from None


def open_trackers(
    config: Config, run: RunFolder, first_step: int, stack: ExitStack
) -> list[Tracker]:
    """`stack` closes them."""
    trackers = []
    if config.log.tensorboard:
        trackers.append(_tensorboard(run, first_step, stack))
    if config.log.wandb:
        trackers.append(_wandb(config, run, stack))
    return [partial(_with_portable_names, tracker) for tracker in trackers]


def _with_portable_names(tracker: Tracker, step: int, values: Mapping[str, Any]) -> None:
    """A source's curve is named by its path, as in `val_loss/notes`."""
    parts = [key.partition("/") for key in values]
    short = portable_names(source for _, _, source in parts)
    keys = [kind + slash + short[source] for kind, slash, source in parts]
    tracker(step, dict(zip(keys, values.values(), strict=True)))


def _tensorboard(run: RunFolder, first_step: int, stack: ExitStack) -> Tracker:
    from tensorboardX import SummaryWriter

    # Purging hides the steps that a killed run logged and never saved.
    writer = SummaryWriter(str(run.path.absolute() / "tensorboard"), purge_step=first_step)
    stack.callback(writer.close)

    def track(step: int, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if value is not None:
                writer.add_scalar(name, value, step)

    return track


def _wandb(config: Config, run: RunFolder, stack: ExitStack) -> Tracker:
    import wandb

    identity = run.path / "wandb-id.txt"  # so that a resumed run goes on in the same charts
    advice = ""
    if identity.exists():
        advice = f"If its run was deleted there, delete {identity}. "
    else:
        write_text(identity, uuid.uuid4().hex[:16])
    name = identity.read_text("utf-8-sig", "replace").strip()
    if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
        raise UserError(f"{identity} holds no id. Delete it to start another run there.")
    sections: dict[str, dict[str, Any]] = {}
    for setting, value in portable_settings([config.flat()])[0].items():
        section, key = setting.split(".", 1)
        sections.setdefault(section, {})[key] = value
    folder = str(run.path.resolve())  # It would print this as it is, escape codes and all.
    quiet: dict[str, Any] = {} if escape(folder) == folder else {"silent": True}
    try:
        remote = wandb.init(
            project=config.log.wandb,
            name=run.path.resolve().name,
            id=name,
            resume="allow",
            dir=run.path,
            config=sections,
            # Its metadata has the command line, with any address's secrets, and local paths.
            settings=wandb.Settings(
                console="off", x_disable_meta=True, disable_git=True, save_code=False, **quiet
            ),
        )
    except wandb.Error as error:
        raise UserError(
            f"Weights & Biases did not start ({error}). {advice}To train without it, set "
            "WANDB_MODE=offline."
        ) from None

    def finish(kind: object, error: BaseException | None, _: object) -> None:
        """Any status but 0 shows there as failed, as a run that did not reach its end should."""
        try:
            remote.finish(exit_code=int(error is not None))
        except Exception as failure:  # Slurm's SIGTERM also ends its process. Our status stands.
            log.warning("Weights & Biases may lack the last steps (%r).", failure)
            with suppress(Exception):
                wandb.teardown()  # or it would try again as Python exits

    stack.push(finish)
    # Its own step counter cannot go back, and a resumed run's does.
    remote.define_metric("*", step_metric="step")
    return lambda step, values: remote.log({"step": step, **values})
