"""`lm.inspect`: a corpus's documents and examples, as a model gets them."""

from collections.abc import Iterator
from typing import Any

from lm.config.data import Sources
from lm.data.inspection import SplitName
from lm.evaluation.inspection import as_dict, find_removed, find_shown

DEFAULT_LIMIT = 10


def inspect(
    sources: Sources = (),
    *,
    split: SplitName | None = None,
    limit: int | None = DEFAULT_LIMIT,
    seq2seq: bool = False,
    removed: bool = False,
    **reading: Any,
) -> Iterator[dict[str, Any]]:
    """The documents or examples of some SOURCEs, a store or a run; with `limit=None`, all of them.

    `reading` takes the options of `lm prepare`. Each dict is a line of `lm inspect --json`.
    With `removed`, they are a sample of what `dedupe` and `filter` removed.
    """
    if removed:
        return iter(find_removed(sources, split, limit, seq2seq, reading))
    return map(as_dict, find_shown(sources, split, limit, seq2seq, reading))
