"""What ten times the context, the batch or the corpus costs, in training and in decoding."""

import statistics

from bench.contest import GIB, spread, table
from bench.decoding import MODEL, fetch_model
from bench.shakespeare import CORPUS
from bench.training import our_steps
from bench.workbench import Workbench


def growth(bench: Workbench, rounds: int) -> str:
    corpus = bench.input(CORPUS)
    tenfold = bench.folder() / "tenfold.txt"
    tenfold.write_bytes(10 * corpus.read_bytes())
    base = {"data.sources": str(corpus), "train.steps": 30, "train.final_eval_tokens": 1}
    changes: dict[str, dict[str, object]] = {
        "`shakespeare`": {},
        "10 x the context": {"model.context": 640, "train.steps": 7},
        "10 x the batch": {"train.batch_size": 120, "train.steps": 7},
        "10 x the corpus": {"data.sources": str(tenfold)},
    }
    laps = [
        [our_steps(bench, base | change, "shakespeare") for change in changes.values()]
        for _ in range(rounds)
    ]
    steps = [
        [
            name,
            spread(1000 * each[n].seconds for each in laps),
            f"{statistics.median(each[n].seconds / each[0].seconds for each in laps):.1f}",
            f"{max(each[n].peak_bytes for each in laps) / GIB:.2f}",
        ]
        for n, name in enumerate(changes)
    ]

    fetch_model()
    times: dict[int, list[float]] = {10: [], 96: [], 960: []}
    for filled in list(times) * rounds:
        job = {"model": MODEL, "prompt": " on" * filled, "tokens": 24}
        times[filled].append(1000 * bench.worker("ours.seconds_per_token", {}, **job).answer)
    return "\n\n".join(
        [
            table(["", "Milliseconds a step", "Ratio", "Peak GiB"], steps),
            table(
                ["Tokens in GPT-2's context of 1,024", "Milliseconds a new token"],
                ([filled, spread(each)] for filled, each in times.items()),
            ),
        ]
    )
