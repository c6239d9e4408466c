"""What a run is about to do, and the checks that can be made before anything is compiled."""

import shutil
from pathlib import Path

from lm.config import Config
from lm.data.store import Store
from lm.errors import UserError
from lm.model.parameters import count_parameters
from lm.training.parallel import DataParallel

# Repeated text is worth nearly as much as new text for about four epochs (Muennighoff et al. 2023).
MEMORISING_EPOCHS = 4


def describe_plan(config: Config, store: Store, parallel: DataParallel) -> list[str]:
    model, train = config.model, config.train
    tokens = train.steps * train.batch_size * model.context
    epochs = tokens / len(store.train)
    lines = [
        f"Model: {count_parameters(model):,} parameters; {model.layers} layers, "
        f"width {model.width}, context {model.context}.",
        f"Plan: {train.steps:,} steps of {train.batch_size} sequences; {tokens:,} tokens, "
        f"{epochs:,.2f} epochs.",
        f"Devices: {len(parallel.devices)} x {parallel.devices[0].device_kind} in "
        f"{parallel.dtype}, each with {parallel.microbatches} x {parallel.rows} sequences a step.",
    ]
    if epochs > MEMORISING_EPOCHS:
        enough = max(1, int(train.steps * MEMORISING_EPOCHS / epochs))
        lines.append(
            f"Warning: in {epochs:,.1f} epochs the model will start to memorise this text. "
            f"Add more, or set train.steps={enough}."
        )
    return lines


def check_validation(store: Store) -> None:
    if len(store.validation) < 2:
        raise UserError(
            f"The validation split has {len(store.validation)} tokens, and needs at least 2. Add "
            "text, or name a validation set with --val."
        )


def check_disk(config: Config, folder: Path, already_saved: int) -> None:
    # Parameters and up to two running averages; a new checkpoint is whole before an old one goes.
    each = 3 * 4 * count_parameters(config.model)
    saves = -(-config.train.steps // config.checkpoint.every)
    needed = each * max(1, min(saves, config.checkpoint.keep + 1) - already_saved)
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise UserError(
            f"Checkpoints need {needed:,} bytes in {folder}, and {free:,} are free. Make room, "
            "lower checkpoint.keep, or choose another --out."
        )
