"""BERT beside Transformers': masked pretraining, and fine-tuning on two of GLUE's tasks."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench.contest import Contest, Lap, table, with_interval, within
from bench.shakespeare import CORPUS
from bench.training import WARM_UP_STEPS
from bench.workbench import Finished, Workbench, peer_environments
from bench.workers import UNSCORED
from lm.data.batches import Batches
from lm.data.store.manifest import open_store
from lm.objectives import objective_of
from lm.objectives.masked import Masked
from lm.runs.folder import RunFolder
from lm.runs.metrics import read_metrics

SST2 = "supervised/glue/sst2"
MRPC = "supervised/glue/mrpc"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BERT = "google-bert/bert-base-uncased"
NO_PAUSES = ("train.eval_every=0", "train.final_eval_tokens=1")
MASKED_SHAPE = ("model.layers=4", "model.width=256")
TIMED_STEPS = 13
SST2_STEPS = 300
SST2_WARM_UP = 30
SST2_RATE = 1e-4


def masked(bench: Workbench) -> Iterator[Contest]:
    """All start from the weights of a short run, and get the same batches with the same masks."""
    start = RunFolder(bench.folder() / "run")
    corpus = bench.input(CORPUS)
    settings = (*MASKED_SHAPE, *NO_PAUSES, f"train.steps={TIMED_STEPS}")
    common = ("train", "bert-small", "--data", corpus, *settings)
    bench.lm(*common, "--out", start.path)
    exported = bench.folder()
    bench.lm("export", start.path, exported)
    batches = _write_batches(start, bench.folder() / "batches.npz")
    tokens = start.config().tokens_per_step

    def ours(optimizer: str, _round: int) -> Lap:
        run = RunFolder(bench.folder())
        done = bench.lm(
            *common, "--init", start.path, f"optimizer.name={optimizer}", "--out", run.path
        )
        rows = list(read_metrics(run.metrics))
        speed = statistics.median(row["tokens_per_second"] for row in rows[WARM_UP_STEPS:])
        return Lap(tokens / speed, done.peak_bytes, [rows[0]["loss"]], tokens)

    def theirs(env: dict[str, str], _round: int) -> Lap:
        done = bench.worker("torch_bert.pretrain", env, folder=exported, batches=batches)
        seconds = statistics.median(done.answer["seconds"][WARM_UP_STEPS:])
        return Lap(seconds, done.peak_bytes, [done.answer["loss"]], tokens)

    contestants: dict[str, Callable[[int], Lap]] = {
        "lm, with Muon": partial(ours, "muon"),
        "lm, with AdamW": partial(ours, "adamw"),
    }
    for way, env in peer_environments().items():
        contestants[f"BertForMaskedLM, with AdamW, {way}"] = partial(theirs, env)
    yield Contest("Masked pretraining", contestants, within(1e-3, "losses of the first step"))


def _write_batches(run: RunFolder, path: Path) -> Path:
    """Saves a run's batches as Transformers takes them, with a label for every position."""
    config = run.config()
    store = open_store(Path(run.record().corpus["store"]))
    make_batch = partial(Masked(config).make_batch, tokenizer=store.tokenizer)
    batches = Batches(objective_of(config).datasets(store).training, make_batch, config.batch_rows)
    ids, labels = [], []
    for batch in map(batches.for_step, range(1, TIMED_STEPS + 1)):
        ids.append(batch["inputs"])
        labels.append(np.full_like(batch["inputs"], UNSCORED))
        used = batch["loss_mask"]
        labels[-1][used.nonzero()[0], batch["places"][used]] = batch["targets"][used]
    np.savez(path, ids=ids, labels=labels)
    return path


def _train_and_score(
    bench: Workbench, files: list[Path], *options: object
) -> tuple[Finished, Finished]:
    """Trains and then scores the validation set, each as a whole command with empty caches."""
    run = bench.folder() / "run"
    data = ("--data", files[0], "--val", files[1], "--label", "label")
    trained = bench.lm("train", "classify", *data, *NO_PAUSES, *options, "--out", run, cold=True)
    return trained, bench.lm("score", run, "--json", cold=True)


def sst2(bench: Workbench) -> Iterator[Contest]:
    """A round is a seed. Our time is the whole command's, and the peer's that of its steps."""
    files = [bench.input(SST2) / f"{split}.tsv" for split in ("train", "validation")]
    recipe: Any = {"steps": SST2_STEPS, "warmup": SST2_WARM_UP, "rate": SST2_RATE}

    def ours(seed: int) -> Lap:
        settings = [f"train.steps={SST2_STEPS}", f"optimizer.warmup_steps={SST2_WARM_UP}"]
        settings += [f"optimizer.learning_rate={SST2_RATE}", f"train.seed={seed}"]
        trained, scored = _train_and_score(
            bench, files, "--init", MINILM, "--column", "sentence", *settings
        )
        return Lap(trained.seconds, trained.peak_bytes, scored.answer["accuracy"])

    def theirs(env: dict[str, str], seed: int) -> Lap:
        job = recipe | {"model_name": MINILM, "files": files, "seed": seed}
        done = bench.worker("torch_bert.classify", env, **job)
        return Lap(done.answer["seconds"], done.peak_bytes, done.answer["accuracy"])

    def listed(values: list[float]) -> str:
        return ", ".join(f"{value:.1f}" for value in values)

    def accuracies(our_scores: list[float], their_scores: list[float]) -> str:
        return (
            f"lm's accuracy by seed is {listed(our_scores)}, and the peer's {listed(their_scores)}"
        )

    contestants: dict[str, Callable[[int], Lap]] = {"lm": ours}
    for way, env in peer_environments().items():
        contestants[f"Transformers {way}"] = partial(theirs, env)
    yield Contest("MiniLM on SST-2", contestants, accuracies)


def mrpc(bench: Workbench, rounds: int) -> str:
    """One run, by Transformers' example recipe: 3 epochs in batches of 32, from a rate of 2e-5."""
    files = [bench.input(MRPC) / f"{split}.jsonl" for split in ("train", "validation")]
    columns = ("--column", "sentence1", "--second-column", "sentence2")
    recipe = (
        "optimizer.learning_rate=2e-5",
        "optimizer.warmup_steps=0",
        "optimizer.weight_decay=0",
    )
    trained, scored = _train_and_score(bench, files, "--init", BERT, *columns, *recipe)
    scores = scored.answer
    rows = [
        [key, with_interval(scores[key], ends), f"{scores['commonest'][key]:.1f}"]
        for key, ends in scores["intervals"].items()
    ]
    headings = ["", "bert-base-uncased (95% interval)", "The commonest label"]
    return f"{table(headings, rows)}\n\n- Training took {trained.seconds:,.0f} s."
