"""What a model of some size and training can be expected to write."""

from typing import NamedTuple

from lm.config.schema import Config
from lm.data.estimate import CorpusSize
from lm.model.parameters import parameter_counts
from lm.objectives import objective_of
from lm.objectives.settings import pretrains_on_documents


class _Level(NamedTuple):
    parameters: float  # the fewest, in the blocks' matrices
    tokens: float
    words: str


# The last two begin at about nanochat's depths 12 and 24, which it has scored beside GPT-2.
_LEVELS = (
    _Level(0, 0, "gibberish, with some of its text's commonest words"),
    _Level(8e4, 5e5, "real words and short phrases in its text's style, with little sense"),
    _Level(2e6, 1e7, "phrases and some whole sentences, with no train of thought"),
    _Level(2e7, 2e8, "mostly grammatical sentences that drift off their topic, and made-up facts"),
    _Level(
        8e7,
        1.2e9,
        "fluent paragraphs with unreliable facts. On broad web text, that is in the range of the "
        "smaller GPT-2 models",
    ),
    _Level(
        6e8,
        5e9,
        "fluent text that keeps to its topic and knows some common facts. On broad web text, that "
        "is in the range of the larger GPT-2 models",
    ),
)


def expectation(config: Config, corpus: CorpusSize) -> list[str]:
    """A line for the plan of a run that learns to continue text from nothing."""
    objective = objective_of(config)
    if not pretrains_on_documents(config):
        return []
    tokens = config.train.steps * config.tokens_per_step
    if corpus.total.is_whole and corpus.total.train_tokens:  # Further passes add little.
        tokens = min(tokens, objective.memorising_epochs * corpus.total.train_tokens)
    parameters = parameter_counts(config.model).in_matrices
    reached = [each for each in _LEVELS if parameters >= each.parameters and tokens >= each.tokens]
    return [f"Expect: {reached[-1].words}. It continues text, and follows no instructions."]
