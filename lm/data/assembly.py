"""Putting each source's new tokens together with those that it had already."""

from collections.abc import Sequence
from functools import partial

from lm.config.data import DataConfig
from lm.data import token_files
from lm.data.inputs import Inputs, Source
from lm.data.store import splits
from lm.data.store.manifest import SourceTokens
from lm.data.store.splits import SplitSpans
from lm.data.store.tokens import Tokens
from lm.ingest.summary import Summary, Tally


def assemble(
    training: Inputs,
    given: Sequence[Source],
    written: Sequence[SplitSpans],
    config: DataConfig,
    vocab_size: int,
    summary: Summary,
) -> list[SourceTokens]:
    """`written` has the text's tokens, for each of the `given` validation sets and then the others.

    The result has one for each training source, and then one for each of those sets.
    """
    tokens = partial(Tokens, vocab_size=vocab_size)
    new_tokens = written[len(given) :]
    replacing = given if config.held_out else []
    existing = [_existing(source, replacing, summary) for source in training.sources]
    room = config.max_tokens
    if room is not None:
        room -= sum(span.count for split in new_tokens for side in split for span in side)
    has_val_file = any(source.is_held_out for source in training.sources)

    assembled = []
    for source, new, (train, theirs) in zip(training.sources, new_tokens, existing, strict=True):
        if room is not None:
            if len(tokens(train)) > room:
                summary.reached_max_tokens = True
            train = tokens(train).between(0, room)
            room -= len(tokens(train))
        is_its_train_file = has_val_file and any(map(token_files.is_training, source.token_files))
        if not (theirs or config.val or source.own_validation or is_its_train_file):
            train, theirs = splits.last_tenth(tokens(train))
        both = tokens(new.train + train), tokens(new.validation + theirs)
        assembled.append(SourceTokens(source.name, *both, is_held_out=source.is_held_out))
    for source, new in zip(given, written, strict=False):
        spans = new.validation + [token_files.span_of(path) for path in source.token_files]
        spans += [span for part in source.stored for span in part.train.spans]
        spans += [span for part in source.stored for span in part.validation.spans]
        assembled.append(SourceTokens(source.name, tokens([]), tokens(spans), is_held_out=True))
    return assembled


def with_own_validation(
    training: Sequence[Source], built: Sequence[SourceTokens]
) -> list[SourceTokens]:
    """Each training source takes its validation files' tokens, which come last in `built`."""
    owners = [n for n, source in enumerate(training) if source.own_validation]
    sources = list(built[: len(built) - len(owners)])
    for n, own in zip(owners, built[len(sources) :], strict=True):
        sources[n] = sources[n]._replace(
            validation=own.validation, validation_marks=own.validation_marks
        )
    return sources


def _existing(source: Source, held_out: Sequence[Source], summary: Summary) -> SplitSpans:
    """Stores and token files keep their own division, unless a validation set is named."""
    train = [span for part in source.stored for span in part.train.spans]
    theirs = [span for part in source.stored for span in part.validation.spans]
    named = {path.resolve() for each in held_out for path in each.token_files}
    for path in source.token_files:
        if path.resolve() not in named:
            side = theirs if token_files.is_validation(path) else train
            side.append(token_files.span_of(path))
    if not held_out:
        return SplitSpans(train, theirs)
    for path in sorted({span.path for span in theirs}):
        Tally(False, summary).skipped("validation tokens that --val replaces", str(path))
    return SplitSpans(train, [])
