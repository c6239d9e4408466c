"""What makes runs' validation losses comparable, and those losses on one scale."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lm.errors import UserError
from lm.experiments.grid import FlatSettings
from lm.experiments.histories import Group, History
from lm.experiments.margins import BlockSums, GroupLosses
from lm.runs.outcome import RunOutcome, overlap

LossColumn = Literal["val_loss", "val_bits_per_byte"]
LOSS, TOKENS, BYTES = range(3)
# Two tokenizers cut the last tenth off a text at slightly different places.
LEAST_SHARED = 0.8
_WORTH_TELLING = 0.01
_TOKENIZERS_UNITS = ("a token", "a prediction")  # An example is one under any tokenizer.


@dataclass(frozen=True)
class Yardstick:
    column: LossColumn
    keeps_weights: bool  # or else each source counts by the size of its held-out text
    notes: Sequence[str]

    def measure(self, group: Group, column: LossColumn | None = None) -> GroupLosses:
        column = column or self.column
        runs = {run.config.train.seed: run for run in group.runs}
        outcomes = {seed: run.outcome for seed, run in runs.items() if run.outcome}
        if len(outcomes) == len(runs):
            return GroupLosses.of_blocks({s: self._sums(o, column) for s, o in outcomes.items()})
        return GroupLosses({seed: run.final(column) for seed, run in runs.items()})

    def _sums(self, outcome: RunOutcome, column: LossColumn) -> BlockSums:
        """Each block has its share of every source."""
        pooled = np.zeros_like(outcome.sources[0].blocks)
        for source in outcome.sources:
            blocks = np.array(source.blocks)
            weight = source.weight if self.keeps_weights else source.tokens
            pooled += weight * blocks / max(blocks[:, TOKENS].sum(), 1)
        if column == "val_loss":
            return pooled[:, [LOSS, TOKENS]]
        return np.asarray(pooled[:, [LOSS, BYTES]] * [1, math.log(2)])


def yardstick_for(runs: Sequence[History]) -> Yardstick:
    """Of runs that have finished. It refuses those whose losses measure different things."""
    first, notes = runs[0], []
    for run in runs[1:]:
        _check_same_loss(first, run)
        _check_same_text(first, run)

    column: LossColumn = "val_loss"
    share_a_tokenizer = len({run.record.tokenizer for run in runs}) == 1
    if not share_a_tokenizer and Group([first]).unit in _TOKENIZERS_UNITS:
        if not all(math.isfinite(run.final("val_bits_per_byte")) for run in runs):
            raise UserError(
                "These runs' tokenizers differ, and their objective has no bits a byte, so their "
                "losses do not compare."
            )
        column = "val_bits_per_byte"
        notes.append("The tokenizers differ, so the runs are compared in bits a byte.")
        sizes = [_held_out_size(run.outcome) for run in runs if run.outcome]
        if sizes and (gap := 1 - min(sizes) / max(sizes)) >= _WORTH_TELLING:
            notes.append(
                f"Their held-out texts differ in length by {gap:.0%}, which widens the intervals. "
                "With --val, all would have the same."
            )
    elif share_a_tokenizer and len(set(map(_scored, runs)) - {()}) > 1:
        notes.append(
            "The runs did not score exactly the same sequences, which widens the intervals."
        )

    # Another corpus may have the sources in another order, or other tokens in them.
    keeps_weights = len({(run.config.data.weights, run.settings["corpus"]) for run in runs}) == 1
    if any(run.config.data.weights for run in runs) and not keeps_weights:
        if old := next((run for run in runs if not run.outcome), None):
            raise UserError(f"These runs weigh their sources differently. {validate_again(old)}")
        notes.append(
            "Each source counts by the size of its held-out text here, and not by data.weights."
        )
    return Yardstick(column, keeps_weights, notes)


def validate_again(run: History) -> str:
    return (
        f"{run.name} has kept only its mean loss. Repeat its `lm train` command, which validates "
        "it again and trains nothing."
    )


def defining_the_loss(settings: FlatSettings) -> list[str]:
    """The settings under which a loss measures something else."""
    of_its_plugin = f"train.{settings['train.objective']}."
    keys = ["train.objective", "train.predicted_share", "data.label", "model.labels"]
    return keys + [key for key in settings if key.startswith(of_its_plugin)]


def _check_same_loss(first: History, run: History) -> None:
    keys = defining_the_loss(first.settings)
    if math.isfinite(first.final("val_bits_per_byte")):  # It predicts every token.
        keys.remove("train.predicted_share")
    for key in keys:
        if first.settings.get(key) != run.settings.get(key):
            raise UserError(
                f"{first.name} and {run.name} differ in {key}, so their losses measure different "
                "things. Compare their scores on a task, with `lm zeroshot` or `lm score`."
            )


def _check_same_text(first: History, run: History) -> None:
    if first.settings["corpus"] == run.settings["corpus"]:
        sizes = [sum(s.tokens for s in o.sources) for o in (first.outcome, run.outcome) if o]
        if len(set(sizes)) > 1:
            raise UserError(
                f"{first.name} and {run.name} left different validation examples out as too long, "
                "so their losses do not compare. Give both a --val whose examples all fit."
            )
        return
    if not (first.outcome and run.outcome):
        raise UserError(
            f"{first.name} and {run.name} have different tokens, and lm cannot tell whether they "
            f"were validated on the same text. {validate_again(run if first.outcome else first)}"
        )
    shorter, longer = sorted(_held_out_size(each) for each in (first.outcome, run.outcome))
    shares = [shorter / longer, overlap(first.outcome.sketch, run.outcome.sketch)]
    if first.config.data.prompt == run.config.data.prompt:  # Else the prompt is what is compared.
        shares.append(overlap(first.outcome.prompt_sketch, run.outcome.prompt_sketch))
    if min(shares) < LEAST_SHARED:
        raise UserError(
            f"{first.name} and {run.name} were validated on different text, so their losses do "
            "not compare. To compare them, train each with the same --val."
        )


def _held_out_size(outcome: RunOutcome) -> float:
    """In bytes, or in predictions if the objective counts no bytes."""
    size = 0.0
    for source in outcome.sources:
        totals = np.sum(source.blocks, axis=0)
        size += source.tokens * (totals[BYTES] / totals[TOKENS] if totals[BYTES] else 1)
    return size


def _scored(run: History) -> tuple[float, ...]:
    """The sizes of its blocks, by which the same sequences are known."""
    sources = run.outcome.sources if run.outcome else []
    return tuple(size for source in sources for _, *sizes in source.blocks for size in sizes)
