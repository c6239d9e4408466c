"""CORE on its real files, against what nanochat's evaluator (92d63d4) did with 20 rows of each."""

import hashlib
import json

import lm
from lm.evaluation.core.suite import CORE_TASKS
from lm.evaluation.datasets import load_benchmarks
from lm.evaluation.prompts import Prompter
from lm.evaluation.task import TaskOptions
from lm.exchange.models import find_model
from tests.helpers import read_rows

ROWS = 20
# A hash of each option's ids, as cut to GPT-2's context, with how many of them it scored.
REQUESTS = {
    "core/hellaswag_zeroshot": "31f6e7eb4b0e",
    "core/jeopardy": "b03ed69ff643",
    "core/bigbench_qa_wikidata": "8b0896ffd610",
    "core/arc_easy": "4699750efa9d",
    "core/arc_challenge": "c1e7513d4c36",
    "core/copa": "63df50320ee9",
    "core/commonsense_qa": "4eaba6e47ecd",
    "core/piqa": "bd46bc559c92",
    "core/openbook_qa": "08e3b88923d8",
    "core/lambada_openai": "239106da1f29",
    "core/hellaswag": "fccb8d2d11e6",
    "core/winograd": "e1eb54cee107",
    "core/winogrande": "8606b68e2841",
    "core/bigbench_dyck_languages": "8993b036c2dc",
    "core/agi_eval_lsat_ar": "271e4c086837",
    "core/bigbench_cs_algorithms": "32df06c07e4a",
    "core/bigbench_operators": "a0c34dcabb7d",
    "core/bigbench_repeat_copy_logic": "e4be39b51043",
    "core/squad": "e19b31053b87",
    "core/coqa": "2e87424173c4",
    "core/boolq": "aac47a296f1c",
    "core/bigbench_language_identification": "d451888b26cd",
}
# For distilgpt2, on a short task of each kind: 1 where it was right.
VERDICTS = {
    "core/copa": "10001111111111101000",
    "core/winograd": "11000001000111110000",
    "core/lambada_openai": "01010000101001100001",
}
STAND_INS = {"core/hellaswag_zeroshot", "core/hellaswag", "core/squad", "core/coqa"}


def test_the_ids_and_the_scored_tokens_are_nanochats(real_data):
    prompter = Prompter(find_model("distilgpt2").tokenizer, 1024)
    found, unpinned = {}, set()
    for benchmark in load_benchmarks(list(CORE_TASKS.values()), TaskOptions(), real_data, ROWS):
        task = benchmark.task
        rows = [[query.request for query in task.ask(case, prompter)] for case in benchmark.cases]
        text = json.dumps([[(request.tokens, request.scored) for request in row] for row in rows])
        found[task.name] = hashlib.sha256(text.encode()).hexdigest()[:12]
        if benchmark.protocol["unpinned_files"]:
            unpinned.add(task.name)
    # The hashes of those four are of the smaller files that stand in for the pinned ones.
    assert unpinned == STAND_INS
    assert found == REQUESTS


def test_the_verdicts_are_nanochats(real_data):
    lm.evaluate("distilgpt2", list(VERDICTS), limit=ROWS, data_dir=real_data, out="out")
    for task, verdicts in VERDICTS.items():
        predictions = read_rows(f"out/predictions/distilgpt2/{task}.jsonl")
        assert "".join(str(int(each["correct"])) for each in predictions) == verdicts
