"""Plain text beside a run's examples, so that a model does not forget it.

The text has a store of its own, which is the pretraining run's if it is the same text. A row holds
either examples or a window of text, in which every token is scored.
"""

from dataclasses import replace

from lm.config.data import DataConfig
from lm.config.schema import Config
from lm.data.corpus import Datasets, too_small
from lm.data.formats.text import Text
from lm.data.mixture import Mixture, check_weights
from lm.data.names import label
from lm.data.store.manifest import Store

# The options that hold for the text too. The others say how to read examples.
_SHARED = ("tokenizer", "max_tokens", "encoding", "exclude", "skip_broken", "extract")


def text_format(data: DataConfig) -> Text:
    """How `data.text` is read."""
    return Text(DataConfig(sources=data.text, **{key: getattr(data, key) for key in _SHARED}))


def mixed_with(examples: Datasets, text: Store, config: Config, window: int) -> Datasets:
    """The text is validated apart, with no weight: a run's own loss stays that of its answers."""
    data = config.data
    reader = text_format(data)
    sources = [source for source in text.by_source() if not source.is_held_out]
    if len(data.text) == 1:  # A store takes one weight, whatever it was made from.
        sources = [text.as_one_source(label(data.text[0]))]
    rows = [reader.training_rows(source, text, config, window) for source in sources]
    for source, own, weight in zip(sources, rows, data.weights_of_text, strict=True):
        if weight and not (source.train and len(own)):
            raise too_small(source, text, window)

    held_out = [reader.validation_set(source, text, config, window) for source in text.by_source()]
    followed = [each._replace(weight=0, is_aside=True) for each in held_out if each.tokens > 0]
    training = examples.training
    check_weights(data.all_weights, [*examples.sizes, *(source.name for source in sources)])
    of_examples = training.datasets if isinstance(training, Mixture) else [training]
    return replace(
        examples,
        training=Mixture([*of_examples, *rows], data.all_weights),
        validation=[*examples.validation, *followed],
        sizes=examples.sizes | {source.name: len(source.train) for source in sources},
    )
