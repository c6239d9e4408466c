"""GPT-2's figures as nanochat publishes them, and when a score may be set beside them."""

from lm.evaluation.core.suite import CORE
from lm.evaluation.results import Departure, Result

MODELS = ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")
# From dev/estimate_gpt3_core.ipynb in karpathy/nanochat, at 92d63d4. The aggregate is `core`.
_FIGURES = {
    CORE: (11.39, 18.49, 21.46, 25.65),
    "core/hellaswag_zeroshot": (30.9, 39.0, 44.0, 50.2),
    "core/hellaswag": (30.8, 39.5, 44.4, 51.2),
    "core/lambada_openai": (32.3, 42.6, 48.8, 52.3),
    "core/piqa": (62.3, 67.0, 69.8, 72.5),
    "core/arc_easy": (41.2, 48.0, 53.5, 59.5),
    "core/arc_challenge": (22.2, 26.2, 26.4, 29.9),
}
GPT2_CONTEXT = 1024
# A much smaller vocabulary than GPT-2's fits much less text into the same context.
FEWEST_IDS = 30_000


def published_figures(task: str) -> dict[str, float]:
    return dict(zip(MODELS, _FIGURES.get(task, ()), strict=False))


def departures(result: Result, vocab_size: int) -> list[Departure]:
    """How a result was measured otherwise than the published ones."""
    protocol = result["protocol"]
    found: list[Departure] = []
    if result["examples"] < protocol["rows_in_data"]:
        found.append("limit")
    if protocol["unpinned_files"]:
        found.append("other_data")
    # GPT-2's own prompts were cut too, so cuts count only where a model sees less than it did.
    sees_less = protocol["context"] < GPT2_CONTEXT or vocab_size < FEWEST_IDS
    if result["shortened"] and sees_less:
        found.append("short_context")
    return found
