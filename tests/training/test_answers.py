"""Training on answers alone, and using the result."""

import json
import math
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
import sacrebleu

import lm
from lm.config.schema import Config
from lm.data.packing import Packed
from lm.errors import UserError
from lm.inference.requests import ScoreRequest
from lm.model.layers import NO_DROPOUT
from lm.model.parameters import assemble
from lm.objectives.causal import Causal
from lm.runs.folder import RunFolder
from lm.tokenizer.bpe import byte_tokenizer
from lm.training.forward import TrainingForward
from lm.training.setup.corpus import corpus_for
from lm.training.setup.resolve import resolve_run
from tests.helpers import (
    GPT2,
    LAYOUTS,
    QUICK,
    column,
    engine_of,
    finish,
    make_parallel,
    prepare,
    random_parameters,
    random_run,
    saved,
    start,
    write,
    write_rows,
)

QA = {"data.prompt": "{q}=", "data.answer": "{a}"}


def table(count=40):
    return write_rows(
        "a.jsonl", [{"q": "x" * (n % 7) + str(n), "a": "y" * (1 + n % 5)} for n in range(count)]
    )


@pytest.mark.parametrize("chunks", [1, 8])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_packing_changes_no_loss_and_no_gradient(layout, chunks):
    store, model = prepare(table(), prompt="{q}=", answer="{a}"), LAYOUTS[layout]
    config = Config(model=model).changed(QA | {"train.loss_chunks": chunks})
    rows = Packed(store.train, store.train_marks, 64, "")
    batch = Causal(config).make_batch(list(rows), None, store.tokenizer)
    context, parameters = make_parallel(config).context, random_parameters(model)

    def packed(parameters):
        return (
            Causal(config)
            .summed_loss(TrainingForward(context, parameters), batch, NO_DROPOUT)
            .total
        )

    texts = [store.tokenizer.decode(rows.record(n).tokens[:-1].tolist()) for n in rows.fitting]
    ids, scored = np.zeros((len(texts), 20), int), np.zeros((len(texts), 19), bool)
    for n, text in enumerate(texts):
        ids[n, : len(text) + 1], scored[n, text.index("=") : len(text)] = (
            [*text.encode(), 256],
            True,
        )

    def alone(parameters):
        logprobs = jax.nn.log_softmax(assemble(model, parameters)(ids[:, :-1]))
        return -(jax.numpy.take_along_axis(logprobs, ids[:, 1:, None], 2)[..., 0] * scored).sum()

    ours, theirs = (jax.jit(jax.value_and_grad(f))(parameters) for f in (packed, alone))
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-3, atol=2e-3), ours, theirs)
    assert batch["loss_mask"].sum() == scored.sum() and len(rows) < len(texts) / 4


def tune(out="run", stop_at=None, devices=1, **changes):
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    settings = QUICK | QA | {"model.context": 32, "train.eval_every": 3} | changes
    return lm.train(data=table(), out=out, overrides=settings, stop_at=stop_at, devices=devices)


@pytest.mark.slow
@pytest.mark.parametrize("how", [{}, {"parallel__mode": "mesh", "parallel__tensor": 2}])
def test_it_resumes_and_shards_like_any_run(how):
    tune("whole")
    tune(stop_at=3)
    tune(devices=4, train__microbatches=2, **how)
    for key in ("loss", "val_loss"):
        assert column("run", key) == pytest.approx(column("whole", key), abs=1e-4)
    tune("again", stop_at=3)
    tune("again")
    jax.tree.map(np.testing.assert_array_equal, saved("again"), saved("whole"))
    with pytest.raises(UserError, match="--prompt and --answer were"):
        tune(data__prompt="{q}:")


def test_a_plan_packs_the_examples_as_training_would(trained_run):
    settings = QA | {"train.sequence_length": 10, "train.epochs": 2}
    with pytest.raises(UserError, match=r"(?s)sequence_length=14 would.*too many.*--skip-broken"):
        lm.plan(init=trained_run, data=table(), overrides=settings)
    plan = lm.plan(init=trained_run, data=table(), overrides=settings | {"data.skip_broken": True})
    store = prepare("a.jsonl", prompt="{q}=", answer="{a}")
    rows = Packed(store.train, store.train_marks, 10, "")
    assert plan.figures["tokens"] == 2 * 10 * len(rows) and rows.too_long
    assert "are left out, not cut" in plan and "a.jsonl, line 35, with 14" in plan


def test_rows_grow_to_hold_the_longest_example():
    random_run("base", GPT2.model_copy(update={"context": 30_000}), byte_tokenizer())
    rows = [{"q": n, "a": "y" * (1100 if n == 7 else 5)} for n in range(200)]
    plan = lm.plan(init="base", data=write_rows("a.jsonl", rows), overrides=QA)
    assert "of 1 x 1536 tokens" in plan and "are left out" not in plan
    rows.append({"q": "outlier", "a": "y" * 20_000})
    plan = lm.plan(init="base", data=write_rows("a.jsonl", rows), overrides=QA)
    assert "of 1 x 1536 tokens" in plan and "1 of the 201 examples" in plan


def test_with_init_the_data_is_read_as_the_model_is_prompted(trained_run, shouter):
    def job(init, data, preset=None, **overrides):
        return resolve_run(preset, data, None, init, overrides)

    turns = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]
    write_rows("chats/a.jsonl", [{"messages": turns, "text": "hi yo"}])
    write("chats/README.md", "What these are.")
    chats = job(trained_run, "chats", **{"optimizer.decay_steps": 2})  # Only `instruct` takes it.
    assert chats.request.preset == "instruct" and chats.config.data.answers_only
    assert job(trained_run, prepare("chats", answers_only=True).folder).config.data.answers_only
    assert not job(trained_run, "chats", "finetune").config.data.answers_only
    assert job(trained_run, write("a.txt", "prose")).request.preset == "finetune"
    assert job(trained_run, table()).request.preset == "finetune"
    assert job(trained_run, table(), **{"data.column": "q"}).request.preset == "finetune"
    assert job(trained_run, write("cut.jsonl", '{"te\n{"text": "a"}')).request.preset == "finetune"
    tools = write_rows("tools.jsonl", [{"messages": turns, "tools": ["count"]}])
    assert job(trained_run, tools).request.preset == "instruct"

    more = write("more.csv", "kind,word,loud\nn,ef,EF\n")
    assert job(shouter.path, more).config.data.prompt == "{kind} {word}>"
    assert job(shouter.path, "chats", "finetune").config.data.answers_only
    mixed = write("mixed/a.txt", "prose").parent
    write_rows("mixed/b.jsonl", [{"messages": turns}])
    with pytest.raises(
        UserError, match=r"b\.jsonl holds conversations, which would be read as plain"
    ):
        corpus_for(job(shouter.path, mixed), lambda: None)
    with pytest.raises(UserError, match="would be read as plain"):
        lm.plan(init=shouter.path, data=mixed)
    classes = {"data.column": "q", "data.label": "a", "model.labels": "-1,0,1"}
    assert job(trained_run, table(), **classes).config.model.labels == ("-1", "0", "1")
    with pytest.raises(UserError, match="another chat template"):
        corpus_for(job(shouter.path, prepare("chats", answers_only=True).folder), lambda: None)


def test_epochs_give_the_steps_unless_those_are_named(trained_run):
    plan = partial(lm.plan, init=trained_run, data=table(400))
    steps = [
        plan(overrides=QA | more).figures["tokens"] // 64 for more in ({}, {"train.epochs": 6})
    ]
    assert steps[1] == pytest.approx(2 * steps[0], abs=1) and steps[0] > 100
    assert plan(overrides=QA | {"train.steps": 7}).figures["tokens"] == 7 * 64
    few = partial(lm.plan, init=trained_run, data=table(10))
    assert few(overrides=QA).figures["tokens"] == 40 * 64
    assert few(overrides=QA | {"train.epochs": 3}).figures["tokens"] <= 6 * 64
    with pytest.raises(UserError, match="not both"):
        plan(overrides=QA | {"train.steps": 7, "train.epochs": 1})


@pytest.fixture(scope="module")
def shouter(tmp_path_factory):
    """It has learned to say the word that follows the kind, in capitals."""
    folder = tmp_path_factory.mktemp("shouter")
    rows = [
        {"kind": f"n{n}", "word": w, "loud": w.upper()} for n in range(30) for w in ("ab", "cd")
    ]
    settings = QUICK | {"model.width": 32, "model.context": 32, "train.steps": 150}
    settings |= {"data.prompt": "{kind} {word}>", "data.answer": " {loud}!"}
    data = write_rows(folder / "a.jsonl", rows)
    return lm.train(data=data, out=folder / "run", overrides=settings, devices=1)


def test_a_tuned_run_fills_in_its_template_and_stops(shouter):
    model, greedy = shouter.load(), {"temperature": 0}
    [sample] = model.sample('{"kind": "n3", "word": "cd"}', **greedy)
    assert (sample.text, sample.finish_reason) == ("CD!", "end_of_text")
    assert "".join(model.stream('{"kind": "n3", "word": "ab"}', **greedy)) == "AB!"
    assert model.generate("n3 ab>", raw=True, **greedy) == " AB!"
    with pytest.raises(UserError, match="with its template"):
        model.generate("x" * 40)


def test_scores_of_answers_are_the_runs_own_and_sacrebleus(shouter):
    assert lm.score(shouter.path)["loss"] == pytest.approx(shouter.val_loss, abs=1e-5)
    accepted = [["no", "AB"], ["CD"], ["A B"], ["cd"]]
    rows = [
        {"kind": f"n{n}", "word": ("ab", "cd")[n % 2], "loud": a} for n, a in enumerate(accepted)
    ]
    scores = lm.score(shouter.path, write_rows("t.jsonl", rows), generate=True, beams=2)
    assert scores["generations"] == []
    scores = scores["seen"]  # It was trained on these prompts, with other answers.
    said = [each["generation"] for each in scores["generations"]]
    streams = [["no!", "CD!", "A B!", "cd!"], ["AB!", None, None, None]]
    assert said == ["AB!", "CD!"] * 2 and (scores["exact_match"], scores["ended"]) == (75, 100)
    assert scores["chrf"] == pytest.approx(sacrebleu.corpus_chrf(said, streams).score)
    assert scores["bleu"] == pytest.approx(sacrebleu.corpus_bleu(said, streams).score)
    assert scores["intervals"]["chrf"] is None and scores["intervals"]["exact_match"][0] < 75
    assert (scores["examples"], scores["documents"], scores["tokens"]) == (5, 4, 26)
    assert lm.score(shouter.path, "t.jsonl", column="word")["tokens"] == 8
    assert lm.score(shouter.path, write("a.txt", "prose"))["tokens"] == 5
    with pytest.raises(UserError, match="--generate needs examples"):
        lm.score(shouter.path, "a.txt", generate=True)


def test_any_model_takes_a_runs_held_out_examples(shouter, trained_run):
    before, after = lm.score(trained_run, shouter.path), lm.score(shouter.path)
    assert before["tokens"] == after["tokens"] and before["loss"] > 10 * after["loss"]
    assert (
        lm.score(shouter.path, RunFolder(shouter.path).record().corpus["store"])["tokens"] == 6 * 5
    )
    whole = lm.score(shouter.path, shouter.path.with_name("a.jsonl"))
    assert (whole["documents"], whole["seen"]["documents"]) == (6, 54)
    assert whole["loss"] == pytest.approx(after["loss"], abs=1e-5)


def test_the_loss_on_answers_is_that_of_each_answer_after_its_prompt(trained_run):
    write("a.fr", "le chat\nun chien\n")
    write("a.en", "the cat\na dog\n")
    model, scores = lm.load(trained_run), lm.score(trained_run, pairs=("a.fr", "a.en"))
    engine, total = engine_of(model), 0
    for prompt, answer in (("le chat\n", "the cat"), ("un chien\n", "a dog")):
        request = ScoreRequest((*(prompt + answer).encode(), 256), len(answer) + 1)
        total -= next(engine.score([request]))[1].logprob
    assert scores["loss"] == pytest.approx(total / 14) and scores["tokens"] == 14
    assert scores["perplexity"] == pytest.approx(math.exp(scores["loss"]))


@pytest.mark.slow
def test_from_a_spreadsheet_to_an_export_by_the_commands(trained_run):
    write("faq.csv", "Question;Answer\n" + "".join(f"cat {n}?;a dog\n" for n in range(30)))
    options = ["--data", "faq.csv", "--prompt", r"Q: {question}\nA:", "--answer", " {answer}"]
    train = partial(start, "lm", "train", "--init", trained_run, *options, "lora.rank=2")
    out, err = finish(train())
    run = "runs/instruct-faq"
    record = json.loads(Path(run, "config.json").read_text())
    assert record["corpus"]["template"]["prompt"] == "Q: {question}\nA:"
    assert "Examples: 27 for training and 3" in err and "score runs/instruct-faq --generate" in out
    assert "Nothing is left to train" in (again := finish(train())[1]) and "Note" not in again
    greedy = ["--temperature", 0, "--max-tokens", 5]
    answer = finish(start("lm", "sample", run, "cat 1?", *greedy))[0]
    raw = finish(start("lm", "sample", run, "Q: cat 1?\nA:", "--raw", *greedy))[0]
    assert raw.removeprefix("Q: cat 1?\nA:").lstrip(" ") == answer
    lines = finish(start("lm", "sample", run, "--prompts", "faq.csv", "--json", *greedy))[0]
    assert json.loads(lines.splitlines()[1])["text"] + "\n" == answer
    write("q.txt", "cat 1?")
    paired = lm.score(run, pairs=("q.txt", write("a.txt", "a dog")), generate=True, max_tokens=1)
    assert paired["seen"]["generations"][0]["prompt"] == "Q: cat 1?\nA:"
    assert "BLEU" in finish(start("lm", "score", run, "--generate"))[0]
    finish(start("lm", "zeroshot", run, "--demo", "--tasks", "lambada"))
    finish(start("lm", "export", run, "exported"))
    assert '"Q: {question}\\nA:"' in Path("exported/README.md").read_text()
    assert "instruct-faq" in lm.report(run).read_text()


@pytest.mark.slow
def test_a_run_on_conversations_keeps_its_template_for_sampling(trained_run):
    rows = [{"instruction": f"cat {n}", "output": "a dog"} for n in range(20)]
    settings = {"train.steps": 3}
    train = partial(
        lm.train, init=trained_run, data=write_rows("a.jsonl", rows), overrides=settings
    )
    train(stop_at=2)
    run = train()
    assert run.path == Path("runs/instruct-a") and run.step == 3
    model, options = run.load(), {"temperature": 0, "max_tokens": 4}
    raw = model.generate("<|user|>hi<|end|><|assistant|>", raw=True, **options).lstrip(" ")
    assert model.generate("hi", **options) == raw
    assert model.generate([{"role": "user", "content": "hi"}], **options) == raw
    assert lm.score(run.path)["loss"] == pytest.approx(run.val_loss, abs=1e-4)
