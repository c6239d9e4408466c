"""examples/dpo.py from a table to a model. tests/parity/test_dpo.py checks its loss."""

import math
from dataclasses import replace

import numpy as np
import pytest

import lm
from lm import registry
from lm.data.prepare import prepare_corpus
from lm.data.template import Template
from lm.exchange.models import find_model
from lm.objectives import OBJECTIVES
from lm.tokenizer.bpe import byte_tokenizer
from lm.training.setup.resolve import resolve_run
from tests.helpers import (
    GPT2,
    QUICK,
    ROOT,
    column,
    import_plugin,
    prose,
    random_run,
    saved,
    write,
    write_rows,
)

END = "<|endoftext|>"


@pytest.fixture(autouse=True)
def plugin():
    import_plugin(ROOT / "examples/dpo.py")


def preferences(count=60):
    rows = [
        {"prompt": f"Ask {n}", "chosen": f"yes {prose(1, n)}", "rejected": f"no {prose(1, n)}"}
        for n in range(count)
    ]
    return write_rows("preferences.jsonl", rows)


def format_of(init=None, **settings):
    settings = {key.replace("__", "."): value for key, value in settings.items()}
    settings = (QUICK if init is None else {}) | settings | {"train.objective": "dpo"}
    launch = resolve_run(None, preferences(), "run", init, settings)
    return launch.example_format, launch.tokenizer


def texts_in(store):
    """Each record's prompt, its chosen answer and its rejected one."""
    found = list(lm.inspect(store.folder, limit=None))
    return [(item["text"].removesuffix("".join(item["scored"])), *item["scored"]) for item in found]


def test_a_prompt_is_put_through_the_template_of_the_run_that_it_starts_from():
    template = Template(prompt="Q: {question}\nA: ", answer="{answer}")
    random_run("tuned", GPT2, byte_tokenizer(), template=template)
    example_format, tokenizer = format_of("tuned")
    texts = texts_in(prepare_corpus(example_format, tokenizer=tokenizer))
    assert ("Q: Ask 0\nA: ", f"yes {prose(1, 0)}{END}", f"no {prose(1, 0)}{END}") in texts
    assert len(texts) == 60


def test_a_prompt_of_the_users_is_kept_for_sampling():
    store = prepare_corpus(format_of(data__prompt="{prompt} -> ")[0])
    assert "Ask 0 -> " in [prompt for prompt, _, _ in texts_in(store)]
    assert store.template.prompt_for("Ask 0") == "Ask 0 -> "


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data__answer": "{chosen}"}, "--answer cannot be used"),
        ({"train__label_smoothing": 0.1}, "DPO takes no train.label_smoothing"),
        ({"train__dpo__beta": 0}, "Bad setting of train.dpo"),
    ],
)
def test_what_it_cannot_honour_is_refused(settings, message):
    with pytest.raises(lm.UserError, match=message):
        format_of(**settings)


def prepared(table, **options):
    example_format, _ = format_of()
    data = example_format.data.model_copy(update={"sources": (str(table),), **options})
    return texts_in(prepare_corpus(replace(example_format, data=data)))


def test_a_conversation_that_a_csv_spells_is_not_learned_as_text():
    turns = "\"[{'role': 'assistant', 'content': 'Yes'}]\""
    table = write("a.csv", f"prompt,chosen,rejected\nOpen?,{turns},No\n")
    with pytest.raises(lm.UserError, match="line 2: chosen holds a list of messages"):
        prepared(table)


def test_a_system_column_is_used_or_refused():
    table = write("a.csv", "system,prompt,chosen,rejected\nBe brief.,Open?,Yes,No\n")
    with pytest.raises(lm.UserError, match=r"system would not be used.*--ignore-columns system"):
        prepared(table)
    [(prompt, _, _)] = prepared(table, ignore_columns=("system",))
    assert "Open?" in prompt and "brief" not in prompt
    [(prompt, _, _)] = prepared(table, prompt="{system} {prompt}")
    assert prompt == "Be brief. Open?"


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 4])
def test_it_learns_resumes_and_leaves_an_ordinary_model(rank, trained_run, monkeypatch):
    settings = {"train.objective": "dpo", "lora.rank": rank, "train.steps": 12}
    settings |= {"train.batch_size": 4, "optimizer.learning_rate": 2e-3, "train.dpo.beta": 0.5}
    settings |= {"data.prompt": "{prompt}\n", "train.eval_every": 6}

    def train(out, **options):
        return lm.train(
            init=trained_run, data=preferences(), out=out, overrides=settings, devices=1, **options
        )

    whole = train("whole")
    assert column("whole", "loss")[-12] == pytest.approx(math.log(2), abs=1e-5)
    assert whole.val_loss < 0.5
    train("parts", stop_at=5)
    assert train("parts").val_loss == whole.val_loss
    np.testing.assert_equal(saved("parts"), saved("whole"))
    assert len(next(lm.inspect("whole"))["scored"]) == 2

    monkeypatch.delitem(OBJECTIVES._parts, "dpo")  # as in a process that has not loaded it
    monkeypatch.delitem(registry._plugged, ("objective", "dpo"))
    with pytest.raises(lm.UserError, match=r"needs the objective dpo from the plug-in dpo\.py"):
        lm.inspect("whole")
    before, after = lm.load(trained_run), lm.load("whole")

    def margin(model):
        chosen, rejected = model.score([("Ask 99\n", "yes cat"), ("Ask 99\n", "no cat")])
        return chosen.logprob - rejected.logprob

    assert margin(after) > margin(before) + 1
    answer = after.generate("Ask 99", max_tokens=4, temperature=0).strip()
    assert answer == after.generate("Ask 99\n", max_tokens=4, temperature=0, raw=True).strip()
    assert lm.score("whole", devices=1)["examples"] == 6
    assert lm.score("whole", "preferences.jsonl", devices=1)["seen"]["examples"] == 54
    assert find_model(lm.export("whole", "exported")).template.prompt == "{prompt}\n"
    # Tuning on the same prompts must not validate on those that the run has been trained on.
    lm.train(
        init="whole", data="preferences.jsonl", out="next", overrides={"train.steps": 1}, devices=1
    )
    held_out = [item["text"] for item in lm.inspect("next", split="validation", limit=None)]
    assert len(held_out) == 6
