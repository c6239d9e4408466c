"""The scores of Radford et al. 2019, for the tasks whose main metric is the paper's."""

from typing import NamedTuple


class PaperScore(NamedTuple):
    parameters: int
    value: float
    is_stated: bool  # in the paper's text or tables, and not approximate


# The paper says 117M, 345M, 762M and 1542M; these count the same, public models.
PARAMETERS = (124_439_808, 354_823_168, 774_030_080, 1_557_611_200)
# LAMBADA is left out for its stop-word filter, and WikiText-2 for its unstated detokenizer.
_SCORES = {
    "coqa": (25.5, 42.5, 50, 55),
    "wmt14_fr_en": (0.8, 2.5, 6.8, 11.5),
    "cnn_dailymail": (16.9, 20.8, 21.5, 21.40),
    "nq_open": (1.0, None, None, 4.1),
    "wmt14_en_fr": (None, None, None, 5),
    "wsc273": (None, None, None, 70.70),
}


def paper_scores(task: str) -> list[PaperScore]:
    pairs = zip(PARAMETERS, _SCORES.get(task, ()), strict=False)
    return [PaperScore(size, x, size == PARAMETERS[-1]) for size, x in pairs if x is not None]
