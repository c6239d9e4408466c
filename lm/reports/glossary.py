"""Tasks, metrics and baselines in plain words, for the figure and the page."""

from typing import NamedTuple

from lm.evaluation.results import Result, is_of_core
from lm.evaluation.tasks import BUILT_IN, find_task
from lm.evaluation.tasks.answering import ShortAnswer
from lm.evaluation.tasks.choice import MultipleChoice
from lm.evaluation.tasks.language import Perplexity


class Metric(NamedTuple):
    label: str
    about: str
    is_loss: bool = False  # Lower is better.

    @property
    def direction(self) -> str:
        return f"{'lower' if self.is_loss else 'higher'} is better"


class TaskWords(NamedTuple):
    title: str
    dataset: str
    about: str

    @property
    def heading(self) -> str:
        return f"{self.title} ({self.dataset})" if self.dataset else self.title


_PERPLEXITY = (
    "How unsure the model is, as if it chose each {} among this many equally likely ones. "
    "1 would be perfect."
)
_SHARED = "How many {} the model's text shares with the reference answer, from 0 to 100."
METRICS = {
    "acc": Metric("Accuracy", "The percentage of examples that the model gets right."),
    "acc_norm": Metric(
        "Accuracy, adjusted for length",
        "The same, but a choice is judged by how likely it is for each of its characters, so "
        "that short ones have no advantage.",
    ),
    "core": Metric(
        "CORE",
        "The mean of the 22 rescaled accuracies, with the first chance levels. It is the scale of "
        "the published figures.",
    ),
    "core_v2": Metric(
        "CORE v2", "The same, with the three chance levels that its authors later corrected."
    ),
    "last_token_acc": Metric(
        "Last-token accuracy", "The percentage of words whose last token the model gets right."
    ),
    "exact_match": Metric(
        "Exact match",
        "The percentage of answers that equal an accepted one, apart from details such as "
        "letter case.",
    ),
    "exact_match_top_1pct": Metric(
        "Exact match, surest 1%", "The same, on the 1% of answers that the model is surest of."
    ),
    "f1": Metric(
        "F1",
        "How many words the model's answer shares with an accepted one, from 0 (none) to 100 "
        "(the same words). A partly right answer earns part.",
    ),
    "bleu": Metric("BLEU", _SHARED.format("runs of one to four words")),
    "chrf": Metric("chrF", _SHARED.format("runs of one to six characters")),
    "rouge_mean": Metric(
        "Mean ROUGE",
        "How much wording the model's summary shares with the highlights, from 0 to 100: the "
        "mean of the three ROUGE scores.",
    ),
    "rouge1": Metric("ROUGE-1", _SHARED.format("words")),
    "rouge2": Metric("ROUGE-2", _SHARED.format("pairs of adjacent words")),
    "rougeLsum": Metric("ROUGE-L", _SHARED.format("words in the same order")),
    "perplexity": Metric("Perplexity", _PERPLEXITY.format("last word"), is_loss=True),
    "word_perplexity": Metric("Word perplexity", _PERPLEXITY.format("word"), is_loss=True),
    "token_perplexity": Metric(
        "Token perplexity",
        "The same for each token. Only models with the same tokenizer can be compared by it.",
        is_loss=True,
    ),
    "bits_per_byte": Metric(
        "Bits a byte",
        "How many bits it would take to store a byte of the text, if the model compressed it.",
        is_loss=True,
    ),
}
# Each with a few words for a legend, and a sentence.
BASELINES = {
    "chance": ("a random choice", "What picking a choice at random scores on average."),
    "copy the source": (
        "no translation",
        "The sentence left untranslated. Names and numbers alone earn this much.",
    ),
    "lead-3": (
        "the article's first 3 sentences",
        "The article's first three sentences as its summary. News puts the main facts first, so "
        "this is hard to beat.",
    ),
    "random-3": ("3 random sentences", "Three sentences of the article, picked at random."),
    "no hint": (
        "the model without “TL;DR:”",
        "The same model without “TL;DR:”, so that it just continues the article. The gap to its "
        "score shows whether it understood the request.",
    ),
}
OWN_BASELINE = "no hint"  # Each model has its own. The others depend on the data alone.
SOURCES = {  # of CoQA's stories
    "cnn": "CNN news",
    "gutenberg": "literature",
    "mctest": "children's stories",
    "race": "school exams",
    "wikipedia": "Wikipedia",
}
PROTOCOL = {
    "shots": "Solved examples in the prompt",
    "signatures": "sacreBLEU's signatures",
    "normalize": "Normalization of answers",
    "stride": "Tokens between windows",
    "data_fingerprint": "Checksum of the data",
    "unpinned_files": "Files that are not the pinned ones",
    "chance": "Chance level, in percent",
    "chance_v2": "Chance level in CORE v2",
    "rows_in_data": "Examples in the data",
    "limit": "Limit on examples",
    "seed": "Random seed",
    "demo": "Demo data",
    "model_source": "Model",
    "model_fingerprint": "Checksum of the model",
    "tokenizer_fingerprint": "Checksum of the tokenizer",
    "code_fingerprint": "Checksum of lm's code",
    "plugin_fingerprint": "Checksum of the plug-in",
    "words": "How words are found",
    "context": "Tokens that the model sees at once",
    "precision": "Number format",
}
_BY_MAIN_METRIC = {"acc": MultipleChoice.about, "word_perplexity": Perplexity.about}
# What the main metrics count, in a few words.
COUNTS = {
    "acc": "right answers",
    "exact_match": "right answers",
    "f1": "matching words",
    "bleu": "matching phrases",
    "rouge_mean": "matching wording",
}


def metric(name: str) -> Metric:
    is_loss = "perplexity" in name or "loss" in name
    return METRICS.get(name) or Metric(name, "A metric of this task's own.", is_loss)


def main_metric(result: Result) -> str:
    return next(iter(result["metrics"]), "")


def task_words(result: Result) -> TaskWords:
    """They come from the result and from lm's own tasks, and never from a plug-in's code."""
    name = result["task"]
    if known := BUILT_IN.get(name) or (find_task(name) if is_of_core(result) else None):
        return TaskWords(known.title, known.dataset, known.about)
    if stored := result.get("task_words"):
        words = TaskWords(stored["title"] or name, stored["dataset"], stored["about"])
    elif result["metrics"]:  # A task file's kind shows in its main metric.
        words = TaskWords(name, "", _BY_MAIN_METRIC.get(main_metric(result), ShortAnswer.about))
    else:
        words = TaskWords(name, "", "")
    return words._replace(about=f"{result.get('description', '')} {words.about}".strip())
