"""The figures of Radford et al. 2019, "Language Models are Unsupervised Multitask Learners"."""

from dataclasses import dataclass

# The paper says 117M, 345M, 762M and 1542M; these are the counts of the same, public models.
PARAMETERS = (124_439_808, 354_823_168, 774_030_080, 1_557_611_200)


@dataclass(frozen=True)
class Panel:
    task: str
    title: str
    metric: str
    axis: str
    paper: tuple[
        float | None, ...
    ]  # Only the last is in the paper's text; the rest are approximate.


PANELS = (
    Panel("coqa", "Reading comprehension", "f1", "CoQA F1", (25.5, 42.5, 50, 55)),
    Panel(
        "wmt14_fr_en", "Translation", "bleu", "WMT-14 French-English BLEU", (0.8, 2.5, 6.8, 11.5)
    ),
    Panel(
        "cnn_dailymail",
        "Summarization",
        "rouge_mean",
        "CNN/Daily Mail mean ROUGE",
        (16.9, 20.8, 21.5, 21.40),
    ),
    Panel(
        "nq_open",
        "Question answering",
        "exact_match",
        "Natural Questions exact match",
        (1.0, None, None, 4.1),
    ),
)
