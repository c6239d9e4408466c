"""Teaching a pretrained model the added tokens in its corpus, such as those that end a turn.

Pretraining may never have shown it these, so their embeddings have far to go.
"""

import numpy as np

from lm.config.schema import Config
from lm.data.formats.base import Fitting
from lm.data.store.manifest import Store
from lm.runtime.progress import Activity


def setting_for(config: Config) -> str:
    """LoRA must unfreeze their rows. Where all weights are tuned, they need only a higher rate."""
    return "lora.tokens" if config.lora.rank else "optimizer.fast_tokens"


def taught(config: Config, store: Store, fitting: Fitting) -> Config:
    key = setting_for(config)
    if fitting.has_begun or fitting.start is None or key in fitting.asked:
        return config
    return config.changed({key: _added_tokens_in(store, config)})


def _added_tokens_in(store: Store, config: Config) -> list[int]:
    tokenizer = store.tokenizer
    added = set(tokenizer.added_tokens.values()) - {tokenizer.end_of_text, *tokenizer.prefix}
    unseen = np.array([i for i in added if i < (config.model.vocab_size or 0)], np.int64)
    found: list[int] = []
    with Activity("looking for added tokens"):
        for block in store.train.blocks() if added else ():
            is_here = np.isin(unseen, block)
            found += unseen[is_here].tolist()
            unseen = unseen[~is_here]
    return sorted(found)
