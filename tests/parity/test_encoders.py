"""BERT, XLNet and the classifiers against Transformers', in both directions."""

from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics

import jax
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from sklearn import metrics
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import lm
from lm.config.schema import Config
from lm.evaluation.classification import summarise
from lm.exchange.hf.config_json import read_config
from lm.exchange.hf.weight_files import read_weights
from lm.exchange.models import find_model
from lm.model.layers import NO_DROPOUT
from lm.objectives.settings import load_config
from lm.tokenizer.bpe import byte_tokenizer
from lm.tokenizer.build import hub_tokenizer, train_bpe
from lm.tokenizer.export import write_huggingface_tokenizer
from lm.tokenizer.huggingface import read_huggingface_tokenizer
from lm.training.forward import TrainingForward
from tests.helpers import (
    BERT,
    GPT2,
    MODERN,
    XLNET,
    column,
    make_parallel,
    random_run,
    reviews,
    saved,
    train_classifier,
    write,
    write_rows,
    write_wordpiece,
)

UNCASED, MINILM = "google-bert/bert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2"
TEXT = topics["types"][:20_000] + " Café ÅNGSTRÖM 日本語 🙂 don’t\x00\u00a0" + "x" * 120
SMALL = {"layers": 2, "width": 32, "heads": 4, "hidden": 48, "context": 64}
TOKENIZERS = {
    "bytes": byte_tokenizer,
    "bpe": lambda: train_bpe([TEXT], 400),
    "wordpiece": lambda: read_huggingface_tokenizer(write_wordpiece("words")),
}


def opened(kind, folder):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


def assert_fills_as(model, text, probabilities, tokenizer, tolerance=1e-5):
    for blank, row in zip(lm.fill(model, text), probabilities, strict=True):
        shares, ids = row.topk(5)
        assert [c["probability"] for c in blank["candidates"]] == pytest.approx(
            shares.tolist(), abs=tolerance
        )
        assert [c["token"] for c in blank["candidates"]] == [tokenizer.decode([i]) for i in ids]


@pytest.mark.parametrize("name", [UNCASED, MINILM, "dslim/bert-base-NER"])
def test_wordpiece_gives_transformers_ids(name):
    expected = AutoTokenizer.from_pretrained(name)(TEXT, add_special_tokens=False).input_ids
    assert hub_tokenizer(name).encode(TEXT) == expected


@torch.no_grad()
def test_the_real_berts_candidates_and_attention():
    tokenizer, ours = AutoTokenizer.from_pretrained(UNCASED), lm.load(UNCASED)
    theirs = transformers.BertForMaskedLM.from_pretrained(UNCASED, attn_implementation="eager")
    for text in ("The capital of France is [MASK].", "[MASK] likes [MASK]ing in Zürich"):
        inputs = tokenizer(text, return_tensors="pt")
        result = theirs(**inputs, output_attentions=True)
        blanks = result.logits[inputs.input_ids == tokenizer.mask_token_id].softmax(-1)
        assert_fills_as(ours, text, blanks, tokenizer, 2e-5)
    np.testing.assert_allclose(
        lm.attention(ours, text).weights, torch.cat(result.attentions), atol=5e-5
    )


def test_a_sentence_encoder_has_no_head():
    with pytest.raises(lm.UserError, match="no head"):
        lm.fill(MINILM, "[MASK]")


@pytest.mark.parametrize(("base", "width"), [(MINILM, 384), (UNCASED, 768)])
def test_a_classifier_starts_from_a_real_models_body_and_pooler(base, width):
    train_classifier(base, "run", train__steps=1, optimizer__learning_rate=1e-12)
    ours = opened(AutoModelForSequenceClassification, lm.export("run", "out")).bert.state_dict()
    for name, weight in transformers.AutoModel.from_pretrained(base).state_dict().items():
        np.testing.assert_allclose(ours[name], weight, atol=1e-7, err_msg=name)
    assert saved("run")[1]["parameters"]["classifier.labels.embedding"].shape == (2, width)


def stock(model, like):
    """With every weight random."""
    torch.manual_seed(0)
    for name, weight in model.state_dict().items():
        weight.normal_(float(name.lower().endswith("norm.weight")), 0.25)
    model.save_pretrained("stock")
    write_huggingface_tokenizer(byte_tokenizer(), Path("stock"), like)
    return model.eval()


def stock_bert():
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"intermediate_size": 48, "max_position_embeddings": 64, "pad_token_id": None}
    return stock(
        transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=258, **sizes)), BERT
    )


def stock_xlnet():
    config = transformers.XLNetConfig(vocab_size=257, d_model=32, n_layer=2, n_head=4, d_inner=48)
    return stock(transformers.XLNetLMHeadModel(config), XLNET)


def xlnets_logits(model, ids, ranks, places):
    may_see = (ranks[:, None, :] == 0) | (ranks[:, None, :] < ranks[:, :, None])
    targets = torch.nn.functional.one_hot(places, ids.shape[1]).float()
    return model(ids, perm_mask=(~may_see).float(), target_mapping=targets, use_mems=False).logits


@pytest.mark.parametrize("objective", ["masked", "permutation"])
def test_the_logits_loss_and_gradients_are_transformers(objective):
    theirs = stock_bert() if objective == "masked" else stock_xlnet()
    model, draw = read_config(Path("stock")), np.random.default_rng(0)
    config = Config(model=model).changed(
        {"train.objective": objective, "train.sequence_length": 48}
    )
    context = make_parallel(config).context
    examples = [{"tokens": draw.integers(257, size=size)} for size in (47, 47, 20)]
    batch = context.objective.make_batch(examples, np.arange(3, dtype="u8"), byte_tokenizer())
    given = {name: torch.from_numpy(array).long() for name, array in batch.items()}
    if objective == "masked":
        logits = theirs(given["inputs"], given["segment_ids"]).logits[..., :257]
        logits = logits.take_along_dim(given["places"][..., None], 1)
    else:
        logits = xlnets_logits(theirs, given["inputs"], given["ranks"], given["places"])
    used = batch["loss_mask"]
    loss = torch.nn.functional.cross_entropy(logits[used], given["targets"][used])
    loss.backward()

    def ours(parameters):
        forward, seen = TrainingForward(context, parameters), []
        scored = forward.cross_entropy
        forward.cross_entropy = lambda x, *rest: seen.append(forward.logits(x)) or scored(x, *rest)
        summed = context.objective.summed_loss(forward, batch, NO_DROPOUT).total
        return summed / used.sum(), seen[0]

    differentiate = jax.jit(jax.value_and_grad(ours, has_aux=True))
    (found, our_logits), gradients = differentiate(read_weights(Path("stock"), model))
    np.testing.assert_allclose(our_logits[used], logits[used].detach(), atol=1e-4)
    assert found == pytest.approx(loss.item(), abs=1e-5)
    slopes = {
        n: torch.zeros_like(p) if p.grad is None else p.grad for n, p in theirs.named_parameters()
    }
    theirs.config.save_pretrained("slopes")
    save_file({n: slope.contiguous() for n, slope in slopes.items()}, "slopes/model.safetensors")
    for name, expected in read_weights(Path("slopes"), model).items():
        np.testing.assert_allclose(gradients[name], expected, atol=1e-5, err_msg=name)


def random_model(model, tokenizer, **changes):
    ids = tokenizer.vocab_size + (model.family == "masked" and not tokenizer.has_mask)
    random_run("run", model.model_copy(update={"vocab_size": ids, **changes}), tokenizer)
    return AutoTokenizer.from_pretrained(lm.export("run", "out"))


@pytest.mark.parametrize("kind", TOKENIZERS)
@pytest.mark.parametrize("preset", ["bert-small", "bert-base"])
@torch.no_grad()
def test_an_exported_bert_fills_as_ours_does(preset, kind):
    tokenizer = random_model(load_config(preset).model, TOKENIZERS[kind](), **SMALL)
    text = "The [MASK] sat on a [MASK]."
    inputs = tokenizer(text, return_tensors="pt")
    logits = opened(transformers.AutoModelForMaskedLM, "out")(**inputs).logits
    assert_fills_as(
        "run", text, logits[inputs.input_ids == tokenizer.mask_token_id].softmax(-1), tokenizer
    )
    assert find_model("out").tokenizer == find_model("run").tokenizer


@torch.no_grad()
def test_an_exported_xlnet_fills_as_ours_does():
    tokenizer = random_model(load_config("xlnet-small").model, byte_tokenizer(), **SMALL)
    ids = tokenizer("a ? c?d", return_tensors="pt").input_ids
    hidden = (ids == ord("?")).long()
    theirs = opened(transformers.AutoModelForCausalLM, "out")
    logits = xlnets_logits(theirs, ids, hidden, hidden.nonzero()[None, :, 1])
    assert_fills_as("run", "a [MASK] c[MASK]d", logits[0].softmax(-1), tokenizer)


def xlnets_tokenizer():
    """As the public one: a Unigram, whose class puts <sep> and <cls> after a text."""
    special = ["<unk>", "<s>", "</s>", "<cls>", "<sep>", "<pad>", "<mask>", "<eod>", "<eop>"]
    pieces = [*special, *'▁abcdefghstT."', "▁the", "▁cat", "at"]
    transformers.XLNetTokenizer([(s, -1.0) for s in pieces]).save_pretrained("xl")
    write("xl/config.json", '{"model_type": "xlnet"}')
    Path("xl/tokenizer_config.json").unlink()
    ours, text = read_huggingface_tokenizer(Path("xl")), "The  ``café'' cat\n雨 sat."
    assert [*ours.encode(text), 4, 3] == AutoTokenizer.from_pretrained("xl").encode(text)
    return ours


@pytest.mark.parametrize(
    ("model", "kind"),
    [
        (GPT2, "bpe"),
        (MODERN, "bytes"),
        (BERT, "bpe"),
        (BERT, "wordpiece"),
        (XLNET, "bpe"),
        (XLNET, "unigram"),
    ],
    ids=lambda value: getattr(value, "positions", value),
)
@torch.no_grad()
def test_an_exported_classifier_labels_as_ours_does(model, kind):
    labels = ("für", "gegen", "weder noch")
    tokenizer = random_model(model, TOKENIZERS.get(kind, xlnets_tokenizer)(), labels=labels)
    theirs = opened(AutoModelForSequenceClassification, "out")
    assert tuple(theirs.config.id2label.values()) == labels
    texts = ["The cats sat.", "a", "the cat " * 90, "b c d e f g " * 30]
    for sides in ([texts], [texts, texts[1:] + texts[:1]]):  # The long ones are cut.
        inputs = tokenizer(*sides, return_tensors="pt", padding=True, truncation=True)
        found = [
            [*each["probabilities"].values()]
            for each in lm.classify("run", zip(*sides, strict=True))
        ]
        np.testing.assert_allclose(found, theirs(**inputs).logits.softmax(-1), atol=1e-4)


def test_fine_tuning_on_packed_pairs_follows_transformers_step_by_step():
    """A batch is the whole table, so the order does not matter. Theirs is padded, not packed."""
    rows = [row | {"other": other["review"]} for row, other in pairwise(reviews(17))]
    val = write_rows("val.jsonl", [rows[0] | {"review": "new"}])
    labels = ("bad, sadly", "großartig")
    tokenizer = random_model(BERT, TOKENIZERS["wordpiece"](), labels=labels)
    settings = {"data__second_column": "other", "data__val": [str(val)], "model__dropout": 0}
    settings |= {"train__batch_size": 16, "train__steps": 12, "train__row_examples": 4}
    settings |= {"optimizer__warmup_steps": 0, "optimizer__weight_decay": 0}
    train_classifier("out", "tuned", rows, **settings)

    theirs = opened(AutoModelForSequenceClassification, "out")
    sides = ([row[name] for row in rows] for name in ("review", "other"))
    inputs = tokenizer(*sides, return_tensors="pt", padding=True)
    targets = torch.tensor([labels.index(row["mood"]) for row in rows])
    optimizer = torch.optim.AdamW(theirs.parameters(), 3e-3, weight_decay=0)
    schedule, losses = transformers.get_linear_schedule_with_warmup(optimizer, 0, 12), []
    for _ in range(12):
        (loss := theirs(**inputs, labels=targets).loss).backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
    assert losses[-1] < 0.8 * losses[0]
    np.testing.assert_allclose(column("tuned", "loss"), losses, atol=1e-4)


@pytest.mark.parametrize("count", [2, 5])
def test_the_scores_are_scikit_learns(count):
    draw = np.random.default_rng(0)
    true = draw.integers(min(count, 4), size=200)
    probabilities = draw.random((200, count)) + 0.3 * np.eye(count)[true]
    said, ours = probabilities.argmax(axis=1), summarise(probabilities, true, "abcde"[:count])
    f1 = metrics.f1_score(true, said, average="binary" if count == 2 else "macro")
    expected = metrics.accuracy_score(true, said), f1, metrics.matthews_corrcoef(true, said)
    assert [ours[key] / 100 for key in ("accuracy", "f1", "matthews")] == pytest.approx(expected)
