"""BERT beside Transformers': masked pretraining, and fine-tuning on two of GLUE's tasks."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench.contest import Contest, Lap, table, within
from bench.shakespeare import CORPUS
from bench.training import WARM_UP_STEPS
from bench.workbench import TUNED_ALLOCATOR, Finished, Workbench
from lm.data.batches import Batches
from lm.data.store.manifest import open_store
from lm.objectives import objective_of
from lm.objectives.masked import Masked
from lm.runs.folder import RunFolder
from lm.runs.metrics import read_metrics

SST2, MRPC = "supervised/glue/sst2", "supervised/glue/mrpc"
MINILM, BERT = "sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased"
NO_PAUSES = ("train.eval_every=0", "train.final_eval_tokens=1")
TIMED_STEPS, SST2_STEPS, SST2_WARM_UP, SST2_RATE = 13, 300, 30, 1e-4


def masked(bench: Workbench) -> Iterator[Contest]:
    """All start from the weights of a short run, and get the same batches with the same masks."""
    start, corpus = RunFolder(bench.folder() / "run"), bench.input(CORPUS)
    common = ("train", "bert-small", "--data", corpus, *NO_PAUSES, f"train.steps={TIMED_STEPS}")
    bench.lm(*common, "--out", start.path)
    bench.lm("export", start.path, exported := bench.folder())
    batches, tokens = (
        _write_batches(start, bench.folder() / "batches.npz"),
        start.config().tokens_per_step,
    )

    def ours(optimizer: str, _: int) -> Lap:
        run = RunFolder(bench.folder())
        done = bench.lm(
            *common, "--init", start.path, f"optimizer.name={optimizer}", "--out", run.path
        )
        rows = list(read_metrics(run.metrics))
        speed = statistics.median(row["tokens_per_second"] for row in rows[WARM_UP_STEPS:])
        return Lap(tokens / speed, done.peak_bytes, [rows[0]["loss"]], tokens)

    def theirs(_: int) -> Lap:
        done = bench.worker(
            "torch_bert.pretrain", TUNED_ALLOCATOR, folder=exported, batches=batches
        )
        seconds = statistics.median(done.answer["seconds"][WARM_UP_STEPS:])
        return Lap(seconds, done.peak_bytes, [done.answer["loss"]], tokens)

    contestants: dict[str, Callable[[int], Lap]] = {
        "lm, with Muon": partial(ours, "muon"),
        "lm, with AdamW": partial(ours, "adamw"),
        "BertForMaskedLM, with AdamW": theirs,
    }
    yield Contest("Masked pretraining", contestants, within(1e-3, "losses of the first step"))


def _write_batches(run: RunFolder, path: Path) -> Path:
    config, store = run.config(), open_store(Path(run.record().corpus["store"]))
    make_batch = partial(Masked(config).make_batch, tokenizer=store.tokenizer)
    batches = Batches(objective_of(config).datasets(store).training, make_batch, config.batch_rows)
    ids, labels = [], []
    for batch in map(batches.for_step, range(1, TIMED_STEPS + 1)):
        ids.append(batch["inputs"])
        labels.append(np.full_like(batch["inputs"], -100))
        used = batch["loss_mask"]
        labels[-1][used.nonzero()[0], batch["places"][used]] = batch["targets"][used]
    np.savez(path, ids=ids, labels=labels)
    return path


def _tuned(bench: Workbench, files: list[Path], *options: object) -> tuple[Finished, Finished]:
    """Whole commands, from a cold start: to train, and to score the validation set."""
    run, data = bench.folder() / "run", ("--data", files[0], "--val", files[1], "--label", "label")
    trained = bench.lm("train", "classify", *data, *NO_PAUSES, *options, "--out", run, cold=True)
    return trained, bench.lm("score", run, "--json", cold=True)


def sst2(bench: Workbench) -> Iterator[Contest]:
    """A round is a seed. Our time is the whole command's, and the peer's that of its steps."""
    files = [bench.input(SST2) / f"{split}.tsv" for split in ("train", "validation")]
    recipe: Any = {"steps": SST2_STEPS, "warmup": SST2_WARM_UP, "rate": SST2_RATE}

    def ours(seed: int) -> Lap:
        settings = [f"train.steps={SST2_STEPS}", f"optimizer.warmup_steps={SST2_WARM_UP}"]
        settings += [f"optimizer.learning_rate={SST2_RATE}", f"train.seed={seed}"]
        trained, scored = _tuned(bench, files, "--init", MINILM, "--column", "sentence", *settings)
        return Lap(trained.seconds, trained.peak_bytes, scored.answer["accuracy"])

    def theirs(seed: int) -> Lap:
        job = recipe | {"model_name": MINILM, "files": files, "seed": seed}
        done = bench.worker("torch_bert.classify", TUNED_ALLOCATOR, **job)
        return Lap(done.answer["seconds"], done.peak_bytes, done.answer["accuracy"])

    def accuracies(*sides: list[float]) -> str:
        listed = (", ".join(f"{each:.1f}" for each in side) for side in sides)
        return "lm's accuracy by seed is {}, and the peer's {}".format(*listed)

    yield Contest("MiniLM on SST-2", {"lm": ours, "Transformers": theirs}, accuracies)


def mrpc(bench: Workbench, rounds: int) -> str:
    """Once, by the recipe of Transformers' examples: 3 epochs of 32, from 2e-5 down to 0."""
    files = [bench.input(MRPC) / f"{split}.jsonl" for split in ("train", "validation")]
    columns = ("--column", "sentence1", "--second-column", "sentence2")
    recipe = (
        "optimizer.learning_rate=2e-5",
        "optimizer.warmup_steps=0",
        "optimizer.weight_decay=0",
    )
    trained, scored = _tuned(bench, files, "--init", BERT, *columns, *recipe)
    scores = scored.answer
    rows = [
        [
            key,
            "{:.1f} ({:.1f} to {:.1f})".format(scores[key], *ends),
            f"{scores['commonest'][key]:.1f}",
        ]
        for key, ends in scores["intervals"].items()
    ]
    headings = ["", "bert-base-uncased (95% interval)", "The commonest label"]
    return f"{table(headings, rows)}\n\n- Training took {trained.seconds:,.0f} s."
