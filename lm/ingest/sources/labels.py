"""Texts with their labels, from a table's rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from lm.config.data import DataConfig
from lm.ingest.readers.rows import Row
from lm.ingest.sources.examples import Example, check_columns


@dataclass(frozen=True)
class Labelled(Example):
    texts: Sequence[str] = ()  # one, or a pair
    label: str = ""


def labelled_maker(
    rows: Sequence[Row], config: DataConfig
) -> tuple[Sequence[str], Callable[[Row], Labelled]]:
    """The columns that a table's texts come from, and how. `rows` are its first."""
    assert config.label
    check_columns(rows, config)
    return config.text_columns, partial(_with_label, config.text_columns, config.label)


def _with_label(columns: Sequence[str], label_column: str, row: Row) -> Labelled:
    texts = [row.text(name).strip() for name in columns]
    if not (label := row.text(label_column, may_be_empty=True).strip()):
        raise row.error(f"the label is missing, since {label_column} is empty")
    joined = "\n".join(texts)
    return Labelled(row.place, lambda: [joined], joined, texts=texts, label=label)
