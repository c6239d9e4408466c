"""Direct Preference Optimization (Rafailov et al. 2023), as a plug-in.

    lm --plugin examples/dpo.py train train.objective=dpo --init MODEL --data TABLE

The table has the columns prompt, chosen and rejected. The model learns to make the chosen answer
likelier, and the rejected one less likely, than the model that it started from did.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from pydantic import PositiveFloat

from lm import plugin
from lm.plugin import ANSWER, SECOND, Batch, DatasetRow, Tokenizer, TokenRecord

ARRAYS = ("inputs", "targets", "positions", "segment_ids", "signs")  # with a value for each token


class Preferences(plugin.Prompted):
    """`Prompted` reads the columns, puts the prompt as sampling will, and holds out by prompt."""

    name = "preferences"
    answer_columns = ("chosen", "rejected")

    def encode(self, example: plugin.Example, tokenizer: Tokenizer) -> list[TokenRecord]:
        """One record holds the prompt and both answers, so that nothing can part a pair."""
        chosen, rejected = super().encode(example, tokenizer)
        second = rejected.tokens[rejected.marks == ANSWER]
        marks = [*chosen.marks, *[SECOND] * len(second)]
        return [TokenRecord.of([*chosen.tokens, *second], marks)]

    def places(self, sizes: plugin.RecordSizes) -> plugin.Counts:
        """Each answer follows its own copy of the prompt, and its last token is only a target."""
        return np.asarray(2 * sizes.prompt + sizes.answer + sizes.second - 2)

    def row(self, records: Sequence[TokenRecord]) -> DatasetRow:
        """Pair n has the segments 2n + 1 and 2n + 2, and padding will have 0."""
        texts: list[DatasetRow] = []
        for record in records:
            for own, other, sign in ((ANSWER, SECOND, 1), (SECOND, ANSWER, -1)):
                tokens, marks = (values[record.marks != other] for values in record)
                text = {
                    "inputs": tokens[:-1],
                    "targets": tokens[1:],
                    "positions": np.arange(len(tokens) - 1),
                    "segment_ids": np.full(len(tokens) - 1, len(texts) + 1),
                    "signs": np.where(marks[1:] == own, sign, 0),  # A prompt does not count.
                }
                texts.append(text)
        return {name: np.concatenate([text[name] for text in texts]) for name in ARRAYS}

    def predictions(self, rows: plugin.Packed) -> int:
        return len(rows.fitting)  # The loss has one term for each pair.


class DpoSettings(plugin.Settings):
    beta: PositiveFloat = 0.1  # The higher it is, the nearer the model stays to its start.


@plugin.objective("dpo", DpoSettings)
class Dpo(plugin.Objective):
    unit = "pair"
    needs_reference = True
    tuning_preset = "instruct"

    @property
    def example_format(self) -> plugin.ExampleFormat:
        return Preferences(self.config.data)

    @property
    def geometry(self) -> plugin.Geometry:
        length = self.config.sequence_length
        return plugin.Geometry(length, length, length, "documents")

    @property
    def blind_loss(self) -> float:
        return math.log(2)  # That of a model which prefers neither, as it does at the start.

    def check(self) -> None:
        super().check()
        if self.config.train.label_smoothing or self.config.train.z_loss:
            raise plugin.UserError("DPO takes no train.label_smoothing or train.z_loss.")

    def batch_spec(self, rows: int) -> dict[str, jax.ShapeDtypeStruct]:
        shape = (rows, self.config.sequence_length)
        spec = dict.fromkeys(ARRAYS, jax.ShapeDtypeStruct(shape, np.int32))
        return spec | {"loss_mask": jax.ShapeDtypeStruct(shape, bool)}

    def make_batch(
        self, examples: Sequence[DatasetRow], seeds: plugin.Seeds, tokenizer: Tokenizer
    ) -> Batch:
        batch = self.empty_batch(len(examples))
        for row, example in enumerate(examples):
            for name, values in example.items():
                batch[name][row, : len(values)] = values
            pairs = example["segment_ids"][-1] // 2
            batch["loss_mask"][row, :pairs] = True
        return batch

    def summed_loss(
        self, model: plugin.Forward, batch: Batch, dropout: plugin.Dropout
    ) -> plugin.Loss:
        beta = self.config.train.settings_of("dpo", DpoSettings).beta
        now = preference(model, batch, dropout)
        at_start = preference(model.reference(), batch, plugin.NO_DROPOUT)
        losses = -jax.nn.log_sigmoid(beta * (now - at_start))
        total = jnp.where(batch["loss_mask"], losses, 0).sum()
        return plugin.Loss(total, total)


def preference(
    model: plugin.Forward, batch: Batch, dropout: plugin.Dropout
) -> Float[Array, "rows pairs"]:
    """log p(chosen) - log p(rejected), with each row's pairs first, and zeros after them."""
    mask = plugin.Mask(causal=True, segment_ids=batch["segment_ids"])
    hidden = model.hidden_states(batch["inputs"], mask, dropout, batch["positions"])
    signed = batch["signs"] * model.logprobs(hidden, batch["targets"])
    pairs = (batch["segment_ids"] - 1) // 2  # Padding gets -1, which the sum leaves out.
    is_in_pair = pairs[..., None] == jnp.arange(pairs.shape[1])
    return jnp.where(is_in_pair, signed[..., None], 0).sum(axis=1)
