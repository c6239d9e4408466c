"""Putting each source's new tokens together with those that it had already."""

from collections.abc import Sequence
from functools import partial

from lm.config.schema import DataConfig
from lm.data.sources import token_files
from lm.data.sources.inputs import Inputs, Source
from lm.data.store import splits
from lm.data.store.manifest import SourceTokens
from lm.data.store.splits import Split
from lm.data.store.summary import Summary
from lm.data.store.tally import Tally
from lm.data.store.tokens import Tokens


def assemble(
    training: Inputs,
    held_out: Inputs,
    written: Sequence[Split],
    config: DataConfig,
    vocab_size: int,
    summary: Summary,
) -> list[SourceTokens]:
    """`written` has the text's tokens, for each of the held-out sources and then the others."""
    tokens, given = partial(Tokens, vocab_size=vocab_size), len(held_out.sources)
    existing = [_existing(source, held_out, summary) for source in training.sources]
    room = config.max_tokens
    if room is not None:
        room -= sum(span.count for split in written[given:] for side in split for span in side)
    has_val_file = any(source.is_held_out for source in training.sources)

    assembled = []
    for source, new, (train, theirs) in zip(
        training.sources, written[given:], existing, strict=True
    ):
        if room is not None:
            summary.reached_max_tokens |= len(tokens(train)) > room
            train = tokens(train).between(0, room)
            room -= len(tokens(train))
        is_its_train_file = has_val_file and any(map(token_files.is_training, source.token_files))
        if not (theirs or config.val or is_its_train_file):
            train, theirs = splits.last_tenth(tokens(train))
        both = tokens(new.train + train), tokens(new.validation + theirs)
        if not (source.is_held_out and config.val):
            assembled.append(SourceTokens(source.name, *both, source.is_held_out))
    for source, new in zip(held_out.sources, written, strict=False):
        spans = new.validation + [token_files.span_of(path) for path in source.token_files]
        spans += [span for part in source.stored for span in part.train.spans]
        spans += [span for part in source.stored for span in part.validation.spans]
        assembled.append(SourceTokens(source.name, tokens([]), tokens(spans), is_held_out=True))
    return assembled


def _existing(source: Source, held_out: Inputs, summary: Summary) -> Split:
    """Stores and token files keep their own division, unless a validation set is named."""
    train = [span for part in source.stored for span in part.train.spans]
    theirs = [span for part in source.stored for span in part.validation.spans]
    named = {path.resolve() for path in held_out.token_files}
    for path in source.token_files:
        if path.resolve() not in named:
            side = theirs if token_files.is_validation(path) else train
            side.append(token_files.span_of(path))
    if not held_out.sources:
        return Split(train, theirs)
    for path in sorted({span.path for span in theirs}):
        Tally(False, summary).skipped("validation tokens that --val replaces", str(path))
    return Split(train, [])
