"""The encoder-decoder against Transformers' Marian, in both directions."""

from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import transformers
from peft import AutoPeftModelForSeq2SeqLM
from safetensors.numpy import load_file, save_file

import lm
from lm.config.presets import presets
from lm.config.schema import Config
from lm.data.token_records import ANSWER, PROMPT, START
from lm.exchange.hf.config_json import read_config
from lm.exchange.hf.weight_files import read_weights
from lm.model.layers import NO_DROPOUT
from lm.objectives.seq2seq import Seq2Seq
from lm.objectives.settings import load_config
from lm.tokenizer.bpe import byte_tokenizer
from lm.tokenizer.export import write_huggingface_tokenizer
from lm.training.forward import TrainingForward
from tests.helpers import TRANSLATOR, edit_json, make_parallel, random_run, write_pairs

PAD, END = 0, 256
TEXTS = [
    "Un homme.",
    "Deux chats dorment à l'ombre.",
    "é",
    "Une très longue phrase, n'est-ce pas ?",
]


def stock_marian(**changes):
    """With every weight random, and a start token that is not the end token, as in OPUS-MT."""
    torch.manual_seed(0)
    settings = {"vocab_size": 257, "d_model": 32, "encoder_layers": 3, "decoder_layers": 2}
    for side in ("encoder", "decoder"):
        settings |= {f"{side}_attention_heads": 4, f"{side}_ffn_dim": 48}
    settings |= {
        "max_position_embeddings": 64,
        "scale_embedding": True,
        "forced_eos_token_id": None,
    }
    settings |= {"pad_token_id": PAD, "decoder_start_token_id": 1, "eos_token_id": END}
    model = transformers.MarianMTModel(transformers.MarianConfig(**settings | changes)).eval()
    for name, weight in model.state_dict().items():
        if "embed_positions" not in name:
            weight.normal_(float(name.endswith("norm.weight")), 0.25)
    model.final_logits_bias[0, END] += 2  # so that translations end, at several lengths
    model.save_pretrained("stock")
    write_huggingface_tokenizer(byte_tokenizer(), Path("stock"), TRANSLATOR)
    return model


def their_translations(folder, texts, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    made = model.generate(**tokenizer(texts, return_tensors="pt", padding=True), **options)
    return [[*row[1:], tokenizer.eos_token_id] for row in made.tolist()], tokenizer


def assert_same_translations(ours, folder, texts, beams, **limit):
    theirs, tokenizer = their_translations(folder, texts, num_beams=beams, **limit)
    made = lm.load(ours).sample(texts, beams=beams, max_tokens=limit.get("max_new_tokens"))
    assert [s.tokens for s in made] == [ids[: ids.index(tokenizer.eos_token_id)] for ids in theirs]
    return [sample.text for sample in made]


@pytest.mark.parametrize("activation", ["relu", "swish", "gelu"])
def test_the_logits_loss_and_gradients_of_packed_pairs_are_those_of_padded_ones(activation):
    theirs = stock_marian(activation_function=activation, scale_embedding=activation != "gelu")
    draw = np.random.default_rng(0)
    pairs = [
        [[*draw.integers(2, 256, n), END] for n in sizes] for sizes in ((3, 9), (14, 2), (7, 7))
    ]
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    sources, targets = ([torch.tensor(ids) for ids in side] for side in zip(*pairs, strict=True))
    source, labels = pad(sources, padding_value=PAD), pad(targets, padding_value=-100)
    logits = theirs(source, source != PAD, labels=labels).logits[labels >= 0]
    loss = torch.nn.functional.cross_entropy(logits, labels[labels >= 0], label_smoothing=0.1)
    loss.backward()

    model = read_config(Path("stock"))
    settings = {"train.objective": "seq2seq", "train.label_smoothing": 0.1}
    config = Config(model=model).changed(settings)
    row = {
        "tokens": np.concatenate([[*s[:-1], *t] for s, t in pairs]),
        "marks": np.concatenate(
            [[START, *[PROMPT] * (len(s) - 2), *[ANSWER] * len(t)] for s, t in pairs]
        ),
    }
    batch, context = (
        Seq2Seq(config).make_batch([row], None, byte_tokenizer()),
        make_parallel(config).context,
    )

    def ours(parameters):
        forward, seen = TrainingForward(context, parameters), []
        scored = forward.cross_entropy
        forward.cross_entropy = lambda x, *rest: seen.append(forward.logits(x)) or scored(x, *rest)
        return context.objective.summed_loss(forward, batch, NO_DROPOUT).total / len(logits), seen[
            0
        ]

    (found, our_logits), gradients = jax.jit(jax.value_and_grad(ours, has_aux=True))(
        read_weights(Path("stock"), model)
    )
    np.testing.assert_allclose(our_logits[batch["loss_mask"]], logits.detach(), atol=1e-4)
    assert found == pytest.approx(loss.item(), abs=1e-5)
    for weight in theirs.parameters():
        weight.data = weight.grad if weight.requires_grad else weight.data
    theirs.save_pretrained("gradients")
    for name, expected in read_weights(Path("gradients"), model).items():
        if name != "head_bias":  # Marian does not train it.
            np.testing.assert_allclose(
                gradients[name], expected, atol=1e-5, rtol=1e-4, err_msg=name
            )


@pytest.mark.parametrize("beams", [1, 4])
def test_an_import_translates_as_transformers_does(beams):
    stock_marian(activation_function="swish", scale_embedding=False, pad_token_id=END)
    assert len(set(assert_same_translations("stock", "stock", TEXTS, beams, max_new_tokens=12))) > 1


@pytest.mark.parametrize("beams", [1, 4])
def test_an_export_translates_in_transformers_as_the_run_does(translator, beams):
    lm.export(translator, "exported")
    texts = ["un chat dort", *Path(write_pairs(40, seed=2)[0]).read_text("utf-8").splitlines()]
    assert assert_same_translations(translator, "exported", texts, beams)[0] == "NAPS CAT A"
    theirs = transformers.AutoTokenizer.from_pretrained("exported")
    message = [{"role": "user", "content": f" {texts[0]}\n"}]
    assert theirs.apply_chat_template(message)["input_ids"] == theirs.encode(texts[0])


SMALL = {"width": 32, "heads": 4, "hidden": 48, "context": 64, "vocab_size": 257}
PRESETS = [model for name in presets() if (model := load_config(name).model).encoder_layers]


@pytest.mark.parametrize(
    "model",
    [
        TRANSLATOR,
        TRANSLATOR.model_copy(update={"bias": False, "activation": "gelu", "head_bias": True}),
        *(model.model_copy(update=SMALL) for model in PRESETS),
    ],
)
def test_an_exports_attention_is_transformers(model):
    random_run("run", model, byte_tokenizer())
    lm.export("run", "exported")
    theirs, report = transformers.MarianMTModel.from_pretrained(
        "exported", attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    maps = lm.attention("run", TEXTS[1], target="Two cats.")
    source = transformers.AutoTokenizer.from_pretrained("exported")(TEXTS[1], return_tensors="pt")
    with torch.no_grad():
        seen = theirs(**source, decoder_input_ids=torch.tensor([maps.ids]), output_attentions=True)
    kinds = {"encoder": maps.encoder_weights, "decoder": maps.weights, "cross": maps.cross_weights}
    for kind, weights in kinds.items():
        np.testing.assert_allclose(weights, torch.cat(seen[f"{kind}_attentions"]), atol=1e-4)
    losses = torch.nn.functional.cross_entropy(
        seen.logits[0, :-1], torch.tensor(maps.ids[1:]), reduction="none"
    )
    np.testing.assert_allclose(maps.surprise[1:], losses / np.log(2), atol=1e-3)


def test_peft_gets_a_translators_adapters(translator):
    lm.export(translator, "base")
    settings = {"data.pairs": write_pairs(40)[::-1], "lora.rank": 2, "train.steps": 6}
    lm.train(
        init="base", out="run", overrides=settings | {"optimizer.learning_rate": 3e-3}, devices=1
    )
    lm.export("run", "adapter", adapter=True)
    lm.export("run", "merged")
    ids = {key: torch.tensor([[5, 70, 260]]) for key in ("input_ids", "decoder_input_ids")}
    with torch.no_grad():
        found = AutoPeftModelForSeq2SeqLM.from_pretrained("adapter")(**ids).logits
        before, after = (
            transformers.MarianMTModel.from_pretrained(name)(**ids).logits
            for name in ("base", "merged")
        )
    np.testing.assert_allclose(found, after, atol=2e-4)
    assert (before - after).abs().max() > 0.1


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("encoder_ffn_dim", 64),
        ("activation_function", "tanh"),
        ("share_encoder_decoder_embeddings", False),
    ],
)
def test_a_marian_that_lm_cannot_run_is_refused(key, value):
    stock_marian()
    edit_json("stock/config.json", key, value)
    with pytest.raises(lm.UserError, match=key):
        lm.load("stock")


def test_stored_positions_must_be_the_sinusoids():
    stock_marian()
    name, tensors = "model.encoder.embed_positions.weight", load_file("stock/model.safetensors")
    table = transformers.MarianMTModel.from_pretrained("stock").state_dict()[name]
    save_file(tensors | {name: table.half().numpy()}, "stock/model.safetensors")
    config = read_config(Path("stock"))
    assert read_weights(Path("stock"), config)
    save_file(tensors | {name: table.numpy() * 2}, "stock/model.safetensors")
    with pytest.raises(lm.UserError, match="not the sinusoids"):
        read_weights(Path("stock"), config)
