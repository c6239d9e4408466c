"""What a reader must know about CORE's scores, above all when they compare with no others."""

from collections.abc import Iterator, Sequence

from lm.evaluation.core.published import GPT2_CONTEXT
from lm.evaluation.core.suite import CORE_TASKS
from lm.evaluation.results import Departure, Result

NOT_COMPARABLE = "not comparable"
DEPARTURES: dict[Departure, str] = {
    "limit": "limit",
    "other_data": "other data",
    "short_context": "short context",
}
_MEANINGS: dict[Departure, str] = {
    "limit": "only some of the rows were scored",
    "other_data": "the file is not the pinned one",
    "short_context": "prompts were cut to fit less text than GPT-2 sees",
}
COLUMNS = (
    "GPT-2's column has the figures that nanochat publishes for the 124M model. A chance level in "
    "brackets is that of CORE's second version."
)
PUBLISHED = (
    "the published figures are nanochat's, on all rows of the pinned files, with GPT-2's context "
    f"of {GPT2_CONTEXT:,} tokens. For the aggregate, they are of core, and not of core_v2. They "
    "were computed in bfloat16, which costs the 124M model 1.5 points on LAMBADA."
)


def caveats(result: Result) -> str:
    """For a cell of the tasks' table. `caveats_key` explains it."""
    found = [DEPARTURES[departure] for departure in result.get("not_comparable", ())]
    if cut := result.get("shortened", {}).get("cut_text"):
        found.append(f"{cut:,} cut")
    return ", ".join(found)


def caveats_key(results: Sequence[Result]) -> Iterator[str]:
    found = {departure for result in results for departure in result.get("not_comparable", ())}
    if meanings := [f'"{DEPARTURES[d]}" ({_MEANINGS[d]})' for d in DEPARTURES if d in found]:
        yield (
            f"A task's score is {NOT_COMPARABLE} with published ones if it is marked "
            f"{' or '.join(meanings)}."
        )
    if any(result.get("shortened") for result in results):
        yield 'The rows that are counted as "cut" lost their start, to fit the context.'


def why_not_comparable(result: Result) -> str:
    protocol = result["protocol"]
    reasons = []
    for departure in result.get("not_comparable", ()):
        if departure == "limit":
            reasons.append(f"it has {result['examples']:,} of {protocol['rows_in_data']:,} rows")
        elif departure == "other_data":
            files = ", ".join(path.rpartition("/")[2] for path in protocol["unpinned_files"])
            reasons.append(f"its data is not the pinned commit's ({files})")
        else:
            reasons.append(
                f"{result['shortened']['cut_text']:,} of its prompts were cut to "
                f"{protocol['context']:,} tokens, which is less text than GPT-2 sees"
            )
    return "; ".join(reasons)


def chance_of(task: str) -> str:
    """With the second version's in brackets, where that differs."""
    known = CORE_TASKS[task]
    return f"{known.chance:g}" + (f" ({known.revised_chance:g})" if known.revised_chance else "")
