"""lm-evaluation-harness's `local-completions` against `lm serve`, beside `lm zeroshot`."""

import json
import os
from pathlib import Path
from typing import Any

from bench import servers
from bench.contest import Disagreement, table
from bench.decoding import MODEL
from bench.workbench import Workbench

ROWS = 300  # the first of each set
# For each of our tasks: its file, the harness's definition, and the metrics that both have.
TASKS = {
    "lambada": ("test", "lambada/lambada_openai.yaml", ("acc", "perplexity")),
    "piqa": ("validation", "piqa/piqa.yaml", ("acc", "acc_norm")),
}


def scores(bench: Workbench, _rounds: int) -> str:
    data, out = first_rows(bench.input("benchmarks"), bench.folder(), ROWS), bench.folder()
    with servers.ours(bench, MODEL) as server:
        theirs = harness_scores(server.url, data)
    bench.lm("zeroshot", MODEL, "--tasks", ",".join(TASKS), "--data-dir", data, "--out", out)
    ours = our_scores(out)
    rows = [[*key, f"{ours[key]:.4f}", f"{theirs[key]:.4f}"] for key in theirs]
    report = table(["Task", "Metric", "lm zeroshot", "The harness, through lm serve"], rows)
    if any(abs(ours[key] - theirs[key]) > 1e-4 * ours[key] for key in theirs):
        raise Disagreement(f"The scores differ:\n{report}")
    return report


def first_rows(benchmarks: Path, folder: Path, count: int) -> Path:
    for task, (split, _, _) in TASKS.items():
        lines = (benchmarks / task / f"{split}.jsonl").read_bytes().splitlines(keepends=True)
        (folder / task).mkdir(parents=True)
        (folder / task / f"{split}.jsonl").write_bytes(b"".join(lines[:count]))
    return folder


def harness_scores(url: str, data: Path) -> dict[tuple[str, str], float]:
    """With the harness's own tasks, read from local files, and with the server's tokenizer."""
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
    import lm_eval
    from lm_eval.tasks import TaskManager

    for task, (split, definition, _) in TASKS.items():
        files = {"data_files": {split: str(data / task / f"{split}.jsonl")}}
        local: dict[str, object] = {
            "include": str(Path(lm_eval.__file__).with_name("tasks") / definition),
            "task": task,
            "tag": [],
            "dataset_path": "json",
            "dataset_name": None,
            "dataset_kwargs": {**files, "cache_dir": str(data / "cache")},
            "training_split": None,
        }
        (data / f"{task}.yaml").write_text(json.dumps(local))
    results: Any = lm_eval.simple_evaluate(
        "local-completions",
        model_args={"base_url": f"{url}/v1/completions", "tokenizer_backend": "remote"},
        batch_size=16,
        tasks=list(TASKS),
        task_manager=TaskManager(include_path=str(data), include_defaults=False),
        bootstrap_iters=0,
    )
    return {
        (task, metric): results["results"][task][f"{metric},none"] * (100 if "acc" in metric else 1)
        for task, (_, _, metrics) in TASKS.items()
        for metric in metrics
    }


def our_scores(out: Path) -> dict[tuple[str, str], float]:
    entries = json.loads((out / "results.json").read_bytes())
    return {
        (each["task"], name): value for each in entries for name, value in each["metrics"].items()
    }
