"""Learning to translate Multi30k from French to English, beside Transformers' Marian."""

from collections.abc import Sequence
from pathlib import Path

from bench.contest import table, with_interval
from bench.workbench import Workbench, peer_environments
from lm.evaluation.measures import Measure, paired_interval
from lm.evaluation.metrics import translation_measures

MULTI30K = "supervised/multi30k"
BEAMS = 4
HEADINGS = ["", "BLEU (95% interval)", "chrF", "Seconds to train", "Seconds to translate"]


def _files(bench: Workbench, split: str) -> list[Path]:
    return [bench.input(MULTI30K) / f"{split}.{language}" for language in ("fr", "en")]


def _row(
    bench: Workbench, name: str, texts: Sequence[str], *seconds: float
) -> tuple[list[object], Measure]:
    references = _files(bench, "test2016")[1].read_text("utf-8").splitlines()
    scores = translation_measures(texts, references)
    bleu = with_interval(scores["bleu"].value, scores["bleu"].interval())
    return [name, bleu, f"{scores['chrf'].value:.1f}", *map(round, seconds)], scores["bleu"]


def _ours(bench: Workbench, preset: str) -> tuple[list[object], Measure]:
    """Trains and then translates, each as a whole command with empty caches."""
    run = bench.folder() / "run"
    sources = _files(bench, "test2016")[0]
    trained = bench.lm("train", preset, "--pairs", *_files(bench, "train"), "--out", run, cold=True)
    made = bench.lm("sample", run, "--prompts", sources, "--beams", BEAMS, cold=True)
    return _row(bench, f"`{preset}`", made.text.splitlines(), trained.seconds, made.seconds)


def race(bench: Workbench, rounds: int) -> str:
    """One run each. The peer's times are those of its loops alone."""
    ours, bleu = _ours(bench, "translator")
    files = {"training": _files(bench, "train"), "test": _files(bench, "test2016")[0]}
    rows, differences = [ours], []
    for way, env in peer_environments().items():
        peer = bench.worker("torch_marian.learn", env, beams=BEAMS, **files).answer
        theirs, their_bleu = _row(bench, f"Marian {way}", peer["texts"], *peer["seconds"])
        low, high = paired_interval(bleu, their_bleu)
        rows.append(theirs)
        differences.append(f"- lm's BLEU less Marian's {way}: {low:.1f} to {high:.1f}")
    return "\n".join([table(HEADINGS, rows), "", *differences])


def long_run(bench: Workbench, rounds: int) -> str:
    return table(HEADINGS, [_ours(bench, "translator-long")[0]])
