"""The settings that follow from a run's corpus: its vocabulary, its rows, and its length."""

import math
from dataclasses import replace
from typing import NamedTuple

from lm.config.schema import Config
from lm.data.corpus import Datasets
from lm.data.estimate import CorpusSize
from lm.data.mixture import shares
from lm.data.store.manifest import Store
from lm.errors import UserError
from lm.objectives import objective_of
from lm.training.setup import finetune
from lm.training.setup.launch import Launch


class Fitted(NamedTuple):
    config: Config
    datasets: Datasets
    size: CorpusSize


def fit_to_store(launch: Launch, store: Store) -> Fitted:
    tokenizer = store.tokenizer
    config = with_vocabulary(launch.config, tokenizer.vocab_size, tokenizer.has_mask)
    config = objective_of(config).fit(store, launch.fitting)
    objective = objective_of(config)
    objective.check_tokenizer(tokenizer)
    finetune.check_ids(config, store)
    datasets = objective.datasets(store)
    if launch.origin:
        changes = finetune.describe_changes(launch.origin, config, tokenizer)
        datasets = replace(datasets, notes=[*changes, *datasets.notes])
    size = CorpusSize.exactly(tokenizer.vocab_size, datasets.sizes)
    return Fitted(_with_epochs(launch, config, size), datasets, size)


def fit_to_estimate(launch: Launch, size: CorpusSize) -> tuple[Config, list[str]]:
    """For a plan that has no tokens to go by. The notes say what it had to assume."""
    config = with_vocabulary(launch.config, size.vocab_size, size.has_mask)
    config, notes = objective_of(config).example_format.fit_unread(config)
    if launch.origin and launch.tokenizer:
        notes = [*finetune.describe_changes(launch.origin, config, launch.tokenizer), *notes]
    if launch.run.has_begun():  # It knows its steps better.
        return config, notes
    return _with_epochs(launch, config, size), notes


def with_vocabulary(config: Config, tokenizer_size: int, has_mask: bool) -> Config:
    needed = tokenizer_size + objective_of(config).extra_tokens(has_mask)
    size = config.model.vocab_size or needed
    if size < needed and not config.train.init:  # `finetune.check_ids` sees to such a model.
        raise UserError(
            f"model.vocab_size is {size}, but the tokenizer has {needed} ids. Leave it unset, or "
            "choose a smaller tokenizer."
        )
    return config.changed({"model.vocab_size": size})


def _with_epochs(launch: Launch, config: Config, corpus: CorpusSize) -> Config:
    """`train.epochs` gives the steps, unless the user named those. A branch's are its parent's."""
    is_branch = launch.fork or (launch.run.exists() and launch.run.record().parent)
    epochs, tokens, asked = config.train.epochs, _epoch(config, corpus), launch.request.keys
    if epochs and "train.epochs" in asked and "train.steps" in asked:
        raise UserError("Give train.steps or train.epochs, not both.")
    if not (epochs and tokens) or is_branch or "train.steps" in asked:
        return config
    steps = math.ceil(epochs * tokens / config.tokens_per_step)
    if "train.epochs" not in asked or "train.min_steps" in asked:
        steps = max(steps, config.train.min_steps)
    return config.changed({"train.steps": steps})


def _epoch(config: Config, corpus: CorpusSize) -> float | None:
    """In tokens. It is one pass over the examples, with as much text as is mixed in meanwhile."""
    data = config.data
    if not data.text:
        return corpus.total.train_tokens
    count = len(data.all_weights) - len(data.text)
    tokens = replace(corpus, sources=corpus.sources[:count]).total.train_tokens
    return tokens and tokens / sum(shares(data.all_weights)[:count])
