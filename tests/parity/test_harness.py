"""The adapter inside the real lm-evaluation-harness, beside its own Transformers model."""

import json
import os
import subprocess
import sys
from pathlib import Path

import lm_eval
import pytest
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from lm_eval.tasks.hellaswag.utils import preprocess
from lm_eval.tasks.wikitext.preprocess_wikitext import wikitext_detokenizer

from lm.evaluation.tasks.choice import _without_markup
from lm.evaluation.tasks.language import detokenize
from lm.harness import HarnessModel
from lm.network.hub import MODEL_ALIASES
from tests.helpers import ROOT, prose, read_rows, write, write_rows

TASKS = {
    "pick": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "gold"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[gold]}}",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 12, "do_sample": False},
    },
    "search": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[gold]}}",
        "generation_kwargs": {
            "until": ["<|endoftext|>"],
            "max_gen_toks": 8,
            "do_sample": False,
            "num_beams": 3,
        },
    },
    "read": {"output_type": "loglikelihood_rolling", "doc_to_target": "page", "doc_to_text": ""},
}


@pytest.fixture(autouse=True)
def local_tasks(tmp_path):
    rows = [
        {
            "q": "The capital of France is",
            "choices": ["Paris", "a fish"],
            "gold": 0,
            "page": prose(1100),
        },
        {"q": "Two and two make", "choices": ["seventeen", "four"], "gold": 1, "page": "Short."},
    ]
    files = {"test": str(write_rows(tmp_path / "rows.jsonl", rows))}
    source = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files, "cache_dir": str(tmp_path / "cache")},
    }
    for name, task in TASKS.items():
        common = {"task": name, "test_split": "test", "doc_to_text": "q"}
        write(f"tasks/{name}.yaml", json.dumps(common | source | task))


def test_all_three_kinds_of_request_agree(gpt2):
    def answers(model):
        manager = TaskManager(include_path="tasks", include_defaults=False)
        found = lm_eval.simple_evaluate(
            model, tasks=list(TASKS), task_manager=manager, bootstrap_iters=0
        )
        return {
            task: [row["filtered_resps"] for row in rows] for task, rows in found["samples"].items()
        }

    ours, theirs = answers(HarnessModel(gpt2)), answers(HFLM(MODEL_ALIASES["gpt2"], device="cpu"))
    assert ours["write"] == theirs["write"] and ours["search"] == theirs["search"]
    assert ours["read"] == [pytest.approx(row, rel=1e-5) for row in theirs["read"]]
    assert ours["pick"] == [
        [(pytest.approx(p, abs=2e-3), top) for p, top in row] for row in theirs["pick"]
    ]


def test_its_command_line(trained_run):
    command = [sys.executable, "-m", "lm.harness", "--model", "jaxlm", "--tasks", "tasks/pick.yaml"]
    options = [
        "--model_args",
        f"pretrained={trained_run}",
        "--output_path",
        "out",
        "--trust_remote_code",
    ]
    subprocess.run([*command, *options], check=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    [results] = Path("out").rglob("results*.json")
    assert json.loads(results.read_text())["n-samples"]["pick"]["effective"] == 2


def test_text_is_cleaned_as_the_harness_does(real_data):
    for row in read_rows(real_data / "benchmarks/wikitext2/test.jsonl"):
        assert detokenize(row["page"]) == wikitext_detokenizer(row)
    text = " [header] Tea [title] Boil it  [step] now. "
    assert _without_markup(text) == preprocess(text)
