"""Where a run's state comes from: its own checkpoint, its parent's, another model, or the seed."""

from dataclasses import dataclass
from typing import Any

from lm.exchange.models import StoredModel, find_base
from lm.model.lora import draw_adapters
from lm.model.parameters import draw_parameters, parameter_shapes
from lm.runs.checkpoints.load import Loaded
from lm.runs.folder import RunFolder
from lm.runs.metrics import read_metrics
from lm.runs.record import Best
from lm.runtime import hosts
from lm.training.parallel.base import Parallel
from lm.training.setup.branch import Fork


@dataclass(frozen=True)
class StartingPoint:
    step: int
    groups: Loaded  # on the devices
    is_new: bool = True  # or else it is the run's own checkpoint
    first_step: int = 0  # at which a branch left its parent
    best: Best | None = None


def starting_point(
    run: RunFolder, parallel: Parallel, origin: StoredModel | None, fork: Fork | None
) -> StartingPoint:
    """All hosts must call it. Each reads only what its devices will hold."""
    placement, config, checkpoints = parallel.placement, parallel.config, run.checkpoints()
    with hosts.together():
        listed, own, record = checkpoints.listed(), checkpoints.own(), run.record()
    hosts.agree("the checkpoints that they see", [listed, own], hosts.SHARED_DISK)
    first_step = record.parent.step if record.parent else 0

    def with_base(groups: Loaded) -> Loaded:
        if config.lora.rank:
            with hosts.together():
                base = find_base(run)
            groups["parameters"] = _weights_of(base, run, parallel) | groups["parameters"]
        return groups

    if listed and not fork:
        step, groups = checkpoints.load_newest(parallel.saved_group_names, parallel.saved_placement)
        with hosts.together():
            best = run.best() or _best_logged(run, step, parallel)
            hosts.agree("the best step that they see", repr(best), hosts.SHARED_DISK)
            if hosts.is_first():
                checkpoints.set_aside_after(step)
                checkpoints.clear_unfinished()
                if best and not run.best():
                    run.mark_best(best)
        return StartingPoint(step, with_base(groups), False, first_step, best)
    if fork:
        saved = fork.run.checkpoints().load(
            fork.step, parallel.saved_group_names, parallel.saved_placement
        )
        groups = with_base(saved)
    elif config.lora.rank:
        adapters = draw_adapters(config.model, config.lora, config.train.seed)
        groups = with_base({"parameters": placement.take(adapters)})
    elif origin:
        groups = {"parameters": _weights_of(origin, run, parallel)}
    else:
        groups = {"parameters": placement.take(draw_parameters(config.model, config.train.seed))}
    with hosts.together():
        if hosts.is_first():
            checkpoints.clear_unfinished()
    return StartingPoint(first_step, groups, True, first_step)


def _weights_of(origin: StoredModel, run: RunFolder, parallel: Parallel) -> dict[str, Any]:
    """For another task, a model's head is left behind, and a new one is drawn."""
    ours, theirs, placement = parallel.config.model, origin.config, parallel.placement
    with hosts.together():
        tokenizer = run.tokenizer()
    if ours.has_the_head_of(theirs) and not origin.gains_tokens(tokenizer):
        return origin.read(placement)[1]
    with hosts.together():
        stored = {**origin.read_pooler(), **origin.parameters_for(ours, tokenizer)}
    usable = parameter_shapes(ours).keys() - {"classifier.labels.embedding", "classifier.bias"}
    kept = {name: value for name, value in stored.items() if name in usable}
    return placement.take([*kept.items(), *draw_parameters(ours, parallel.config.train.seed, kept)])


def _best_logged(run: RunFolder, step: int, parallel: Parallel) -> Best | None:
    """A lost best.json must not cost the checkpoint that it stood for."""
    every, kept = parallel.config.train.eval_every, set(run.steps())
    if not (every and parallel.config.checkpoint.keep_best):
        return None
    found = [
        Best(step=row["step"], val_loss=row["val_loss"])
        for row in read_metrics(run.metrics, quiet=True)
        if row["step"] in kept and row["step"] < step and row["step"] % every == 0
        if row.get("val_loss") is not None
    ]
    return min(found, key=lambda best: best.val_loss, default=None)
