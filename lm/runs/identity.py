"""Whether a checkpoint is a run's own, and whether its plug-ins still fit it."""

from pathlib import Path

from lm.config.model import NOISE, ModelConfig
from lm.config.schema import Config
from lm.errors import UserError
from lm.model.parameters import parameter_shapes
from lm.model.stacking import is_stacked, stacked_name
from lm.runs.checkpoints.folder import AnotherModel, ForeignCheckpoint
from lm.runs.checkpoints.manifest import Manifest
from lm.runs.record import AUXILIARY_LOSS, RunRecord

_ANOTHER_MODEL = "The run's weights would make another model. Use the code that it was trained with"
_ANOTHER_LOSS = (
    "To resume the run, use the code that it was trained with. To go on with the new code, start a "
    "branch with --branch"
)
# For each probe: the setting that names the part, what the part is, and what to do.
_PROBED = {
    "model.feed_forward": ("model.feed_forward", "feed-forward layer", _ANOTHER_MODEL),
    "model.mask": ("model.mask", "mask", _ANOTHER_MODEL),
    "optimizer.name": (
        "optimizer.name",
        "optimizer",
        "Use the code that the run was trained with, or start a fresh optimizer with --init",
    ),
    "train.objective": ("train.objective", "objective", _ANOTHER_LOSS),
    AUXILIARY_LOSS: ("model.feed_forward", "auxiliary loss of the layer", _ANOTHER_LOSS),
}


def check_identity(folder: Path, manifest: Manifest, run: RunRecord, config: Config) -> None:
    """`folder` is the checkpoint's, within the run's."""
    foreign, settings = f"{folder} is foreign to this run:", folder.parent.parent / "config.json"
    if (theirs := manifest.identity) == "anonymous":
        _check_shapes(foreign, settings, manifest, config.model)
        if int(folder.name) > run.id_since:
            raise ForeignCheckpoint(f"{foreign} it names no run, and this one did not write it.")
        return
    ours, stored = dict(config.model), dict(theirs.model)
    for key in ours | stored:
        found, value = stored.get(key), ours.get(key)
        if key not in NOISE and found != value:
            raise AnotherModel(f"{foreign} its model.{key} is {found}, and {settings} has {value}.")
    if theirs.tokenizer != run.tokenizer:
        raise AnotherModel(f"{foreign} it was trained with another tokenizer.")
    if theirs.base != (run.base.fingerprint if run.base else None):
        raise AnotherModel(f"{foreign} it and {settings} differ in the model that LoRA adapts.")
    if theirs.run != run.id:
        raise ForeignCheckpoint(
            f"{foreign} run {theirs.run:.8} wrote it, and {settings} has the id {run.id:.8}."
        )
    if str(theirs.step) != folder.name:
        raise ForeignCheckpoint(f"{folder} is misnamed: it holds step {theirs.step}.")


def _check_shapes(foreign: str, settings: Path, manifest: Manifest, model: ModelConfig) -> None:
    found = {name: array.shape for name, array in manifest.arrays.get("parameters", {}).items()}
    wanted = parameter_shapes(model)
    for name in sorted(found | wanted):
        if found.get(name) != wanted.get(name):
            raise AnotherModel(
                f"{foreign} its {name} is {found.get(name, 'absent')}, and for the model in "
                f"{settings}, that is {wanted.get(name, 'absent')}."
            )


def check_plugins_parameters(run: Path, manifest: Manifest, model: ModelConfig) -> None:
    """An edit to a plug-in's layer must not pass for damage to the checkpoints."""
    stored = {
        stacked_name(name): array.shape[1:] if is_stacked(name) else array.shape
        for name, array in manifest.arrays["parameters"].items()
    }
    made = {stacked_name(name): shape for name, shape in parameter_shapes(model.shallow()).items()}
    for name in sorted(stored | made):
        if stored.get(name) != made.get(name):
            raise UserError(
                f"The plug-in now makes other parameters than {run} has: {name} is "
                f"{made.get(name, 'absent')}, and in the run, {stored.get(name, 'absent')}. Use "
                "the code that the run was trained with."
            )


def edited_plugin(run: Path, probe: str, config: Config) -> UserError:
    setting, part, advice = _PROBED[probe]
    return UserError(
        f"The {part} {config.flat()[setting]} no longer computes what it did when {run} was "
        "trained, so it has been edited, or it draws numbers without a seed. "
        f'{advice}. To accept the change, delete "{probe}" from "probes" in '
        f"{run / 'config.json'}."
    )
