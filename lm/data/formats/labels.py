"""Texts, or pairs of texts, with their labels."""

from lm.config.schema import Config
from lm.data.formats.base import ExampleFormat, Fitting
from lm.data.labelled import with_labels
from lm.data.store.manifest import Store


class Labels(ExampleFormat):
    fitted_settings = ("model.labels", "train.row_examples", "train.row_length")
    fixed_settings = ("data.column", "data.second_column", "data.label")
    is_packed = True

    def fit(self, config: Config, store: Store, fitting: Fitting) -> Config:
        return with_labels(config, store, fitting.start.labels if fitting.start else ())

    def fit_unread(self, config: Config) -> tuple[Config, list[str]]:
        if config.model.labels:
            return config, []
        note = (
            "Note: the table is not tokenized, so this takes two labels, and texts of full length."
        )
        return config.changed({"model.labels": ["0", "1"]}), [note]
