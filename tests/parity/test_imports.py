"""Random models and tokenizers that Transformers saved: imported, fine-tuned and exported."""

import json
import re
from pathlib import Path
from pydoc_data.topics import topics

import jax
import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import lm
from lm.config.model import ModelConfig
from lm.exchange.hf import generation_config
from lm.exchange.hf.config_json import check_spare_keys, read_config_and_rest
from lm.exchange.hf.families import BY_TYPE
from lm.exchange.models import find_model
from lm.model.parameters import assemble
from lm.tokenizer.bpe import byte_tokenizer
from lm.tokenizer.build import named_tokenizer
from lm.tokenizer.chat import encode_chat
from lm.tokenizer.export import write_huggingface_tokenizer
from tests.helpers import column, prose, write
from tests.tokenizer.test_huggingface import family

IDS = np.random.default_rng(0).integers(257, size=(1, 128))
GPT2 = {"n_layer": 1, "n_embd": 32, "n_head": 2, "n_positions": 128}
LLAMA = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 2, "head_dim": 16}
LLAMA |= {"num_key_value_heads": 1, "intermediate_size": 48, "max_position_embeddings": 128}
STRETCH = {"factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 0.5, "high_freq_factor": 3.0} | STRETCH
YARN = {"rope_type": "yarn"} | STRETCH
# What Transformers' classes have, beyond the keys that lm reads or judges by their values.
HARMLESS = re.compile(
    r".*(dropout|_prob|drop|_token_id)|summary_.*|output_.*|return_dict|use_cache|init.*"
    r"|model_type|architectures|dtype|transformers_version|_name_or_path|id2label|label2id"
    r"|problem_type|chunk_size_feed_forward|is_(encoder_)?decoder|add_cross_attention"
    r"|pretraining_tp|layer_types|use_sliding_window|max_window_layers|decoder_vocab_size"
    r"|d_head|same_length|(mem|reuse)_len|use_mems_(eval|train)|(start|end)_n_top"
)
SHORT = {"train.steps": 2, "train.batch_size": 2, "optimizer.warmup_steps": 0}


def save(kind, changes=(), auto=AutoModelForCausalLM, rows=257):
    """A model in `theirs`, with bytes for tokens. `changes` are written as they are spelled."""
    torch.manual_seed(0)
    settings = (GPT2 if kind == "gpt2" else LLAMA) | {"vocab_size": rows} | dict(changes)
    settings |= {"bos_token_id": 256, "eos_token_id": 256}
    copied = json.loads(json.dumps(settings))  # Transformers fills in the tables that it is given.
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **copied))
    for parameter in model.parameters():
        parameter.data.normal_(std=0.4)
    model.save_pretrained("theirs")
    classes = [type(model).__name__]
    write(
        "theirs/config.json", json.dumps(settings | {"model_type": kind, "architectures": classes})
    )
    write_huggingface_tokenizer(byte_tokenizer(), Path("theirs"), ModelConfig(context=128))


def their_logits(folder):
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(folder)(torch.tensor(IDS)).logits.numpy()


def our_logits(model):
    stored = find_model(model)
    return jax.jit(lambda d: d(IDS))(assemble(stored.config, stored.read_parameters()))


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-4)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}, "rope_theta": 500.0}),
        ("llama", {"rope_scaling": LLAMA3, "rope_theta": 500.0}),
        ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 90.0}, "rope_theta": 500.0}),
        ("llama", {"rope_scaling": YARN, "rope_parameters": {"rope_theta": 90.0}}),
        ("llama", {"rope_scaling": YARN, "original_max_position_embeddings": 64}),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 4.0}}),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 2.0}}),
        (
            "qwen2",
            {"rope_parameters": YARN | {"beta_fast": 3, "beta_slow": 0.3, "truncate": False}},
        ),
        ("qwen3", {"rope_parameters": YARN | {"attention_factor": 1.5, "factor": None}}),
        ("qwen3", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
        ("qwen2", {"sliding_window": 8, "max_window_layers": 0, "tie_word_embeddings": True}),
        ("qwen2", {"sliding_window": 8, "use_sliding_window": True, "max_window_layers": 2}),
        ("qwen3", {"attention_bias": True}),
        ("llama", {"attention_bias": True}),
        ("llama", {"mlp_bias": True}),
        ("mistral", {"sliding_window": None}),
        ("gpt2", {"add_cross_attention": True}),
    ],
)
def test_logits_survive_import_and_export(kind, changes):
    save(kind, changes)
    expected = their_logits("theirs")
    assert_close(our_logits("theirs"), expected)
    assert_close(their_logits(lm.export("theirs", "out")), expected)
    exported = json.loads(Path("out/config.json").read_text())
    # Under the type `qwen2`, AutoTokenizer would split text as Qwen does.
    assert exported["model_type"] == {"mistral": "llama", "qwen2": "llama"}.get(kind, kind)
    assert exported.get("n_ctx") == exported.get("n_positions")  # for llama.cpp's converter


def test_gpt2_with_relu_and_unscaled_attention():
    save("gpt2", {"activation_function": "relu", "scale_attn_weights": False})
    assert_close(our_logits("theirs"), their_logits("theirs"))


def test_what_is_for_other_programs_changes_no_logit_and_is_exported():
    auto = transformers.AutoModelForSequenceClassification
    save("gpt2", {"resid_pdrop": 0.2, "trained_by": "someone"}, auto)
    write("theirs/additional_chat_templates/tool_use.jinja", "tools")
    write("theirs/generation_config.json", '{"suppress_tokens": [3], "eos_token_id": 256}')
    assert_close(our_logits("theirs"), their_logits("theirs"))
    before, after = map(auto.from_pretrained, ("theirs", lm.export("theirs", "out")))
    assert_close(*(model(torch.tensor(IDS)).logits.detach() for model in (before, after)))
    for key in ("architectures", "resid_pdrop", "trained_by"):
        assert getattr(after.config, key) == getattr(before.config, key)
    assert transformers.GenerationConfig.from_pretrained("out").suppress_tokens == [3]
    assert AutoTokenizer.from_pretrained("out").chat_template["tool_use"] == "tools"
    with pytest.raises(lm.UserError, match="suppress_tokens"):
        lm.load("out").generate("a")


def test_a_models_own_penalty_is_applied_unless_another_is_given():
    save("gpt2")
    write("theirs/generation_config.json", '{"repetition_penalty": 3.0, "eos_token_id": 256}')
    theirs, ours = AutoModelForCausalLM.from_pretrained("theirs"), lm.load("theirs")
    texts = []
    for given in ({}, {"repetition_penalty": 1.0}):
        made = theirs.generate(torch.tensor([list(b"abc")]), max_new_tokens=12, **given)
        texts.append(ours.sample("abc", max_tokens=12, temperature=0, **given)[0].tokens)
        assert texts[-1] == made[0, 3:].tolist()
    assert texts[0] != texts[1]


def test_every_setting_that_transformers_has_is_known():
    """A release that adds one fails here, until it is applied, refused or found to be harmless."""
    known = {*generation_config.APPLIED, *generation_config.HARMLESS, *generation_config.LACKING}
    assert known >= transformers.GenerationConfig().to_dict().keys()
    for kind in BY_TYPE:
        keys = transformers.AutoConfig.for_model(kind).to_dict()
        write("config.json", json.dumps(keys | {"sliding_window": None}))
        config, rest = read_config_and_rest(Path())
        check_spare_keys(rest, config, Path("config.json"))
        judged = {*BY_TYPE[kind].only, "sliding_window"}
        assert {key for key in rest.keys() - judged if not HARMLESS.fullmatch(key)} == set(), kind


@pytest.mark.parametrize("shift", [0, 1])
def test_a_stored_head_is_tied_only_if_it_equals_the_embedding(shift):
    save("gpt2")
    tensors = load_file("theirs/model.safetensors")
    tensors["lm_head.weight"] = np.roll(tensors["transformer.wte.weight"], shift, axis=0)
    save_file(tensors, "theirs/model.safetensors", {"format": "pt"})
    assert find_model("theirs").config.tied_head == (shift == 0)
    assert_close(our_logits("theirs"), their_logits("theirs"))


@pytest.mark.parametrize(("kind", "rope"), [("qwen2", YARN), ("llama", LLAMA3)])
def test_a_scaled_model_with_spare_rows_is_fine_tuned_sampled_and_exported(kind, rope):
    save(kind, {"rope_scaling": rope}, rows=264)
    assert_close(our_logits("theirs"), their_logits("theirs"))
    overrides = SHORT | {"train.steps": 8, "optimizer.learning_rate": 0.02}
    run = lm.train(init="theirs", data=write("a.txt", prose(600)), overrides=overrides, devices=1)
    assert column(run.path, "loss")[-1] < column(run.path, "loss")[0] - 0.3
    assert_close(their_logits(lm.export(run.path, "out")), our_logits(run.path)[..., :257])
    prompt = prose(30)[:60]
    made = AutoModelForCausalLM.from_pretrained("out").generate(
        torch.tensor([list(prompt.encode())]), max_new_tokens=12, do_sample=False
    )
    expected = byte_tokenizer().decode(made[0, 60:].tolist())
    assert run.load().generate(prompt, max_tokens=12, temperature=0) == expected


def test_a_pad_token_with_no_embedding_is_refused_only_in_a_text():
    save("llama")
    tokenizer = AutoTokenizer.from_pretrained("theirs")
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained("theirs")
    options = {"init": "theirs", "overrides": SHORT, "devices": 1}
    with pytest.raises(lm.UserError, match=r"holds '\[PAD\]', id 257.* 257 embeddings"):
        lm.train(data=write("padded.txt", f"{prose(600)}[PAD]"), **options)
    assert lm.plan(data=write("a.txt", prose(600)), **options)
    run = lm.train(data="a.txt", **options)
    assert_close(their_logits(lm.export(run.path, "out")), our_logits(run.path))
    assert AutoTokenizer.from_pretrained("out").pad_token_id == 257


def test_a_checkpoint_with_no_tokenizer_is_given_one():
    save("gpt2", rows=50257)
    for path in Path("theirs").glob("tokenizer*"):
        path.unlink()
    options = {"init": "theirs", "data": write("a.txt", prose(2000)), "devices": 1}
    short = SHORT | {"train.sequence_length": 8}
    for named in ({}, {"data.tokenizer": "bpe:300"}):
        with pytest.raises(lm.UserError, match=r"no tokenizer\.json.*--tokenizer gpt2"):
            lm.train(overrides=short | named, **options)
    with pytest.raises(lm.UserError, match="save_pretrained"):
        lm.load("theirs")
    lm.train(overrides=short | {"data.tokenizer": "gpt2"}, stop_at=1, **options)
    run = lm.train(overrides=short | {"data.tokenizer": "gpt2"}, **options)
    tokenizer = find_model(run.path).tokenizer
    assert run.step == 2 and tokenizer == named_tokenizer("gpt2")
    assert tokenizer.end_ids == {256, 50256}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Qwen2", {"added_tokens_decoder": {"600": {"content": "<|im_end|>", "special": True}}}),
        ("GPT2", {"add_bos_token": True}),
    ],
)
def test_a_tokenizer_in_two_files(kind, settings):
    text = "".join(topics.values())[:50_000] + " e\u0301té 12345...\n\n<|im_end|>"
    trained = getattr(transformers, f"{kind}Tokenizer")().train_new_from_iterator([text], 600)
    Path("two").mkdir()
    trained.backend_tokenizer.model.save("two")
    settings = settings | {"tokenizer_class": f"{kind}Tokenizer"}
    write("two/tokenizer_config.json", json.dumps(settings))
    expected = AutoTokenizer.from_pretrained("two").encode(text)
    assert list(named_tokenizer("two").encode_prompt(text)) == expected


CHAT = "{% for m in messages %}{{ bos_token }}{{ m.content }} <tag>{{ eos_token }}\n{% endfor %}"


@pytest.mark.parametrize(
    ("kind", "name", "settings"),
    [
        ("llama", "llama2", {"tokenizer_class": "LlamaTokenizer"}),
        ("llama", "llama2", {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}),
        ("llama", "metaspace", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
        ("mistral", "normalized", {"tokenizer_class": "LlamaTokenizer"}),
        ("gpt2", "gpt2", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
        ("qwen2", "qwen", {"tokenizer_class": "Qwen2Tokenizer"}),
        ("qwen3", "unigram", {"tokenizer_class": "PreTrainedTokenizerFast"}),
    ],
)
def test_the_ids_are_auto_tokenizers_before_and_after_an_export(kind, name, settings):
    save(kind, {"sliding_window": None} if kind == "mistral" else {}, rows=400)
    theirs, ours = family(name)
    theirs.save("theirs/tokenizer.json")
    end = ours.decode([ours.end_of_text])
    settings = settings | {"chat_template": CHAT, "bos_token": end, "eos_token": end}
    write("theirs/tokenizer_config.json", json.dumps(settings))
    ours, turns = find_model("theirs").tokenizer, [{"role": "user", "content": "the cat"}] * 2
    if kind == "qwen2":  # the one type that depends on the tokenizer
        lm.export("theirs", "out")
        assert json.loads(Path("out/config.json").read_text())["model_type"] == kind
    else:
        write_huggingface_tokenizer(ours, Path("out"), ModelConfig(context=128))
        write("out/config.json", json.dumps({"model_type": kind.replace("mistral", "llama")}))
    for folder in ("theirs", "out"):
        auto = AutoTokenizer.from_pretrained(folder)
        for text in ("the cat", " the  cat\n12345 雨 e\u0301", "a<tag>b <tag> c "):
            assert list(ours.encode_prompt(text)) == auto.encode(text)
        assert encode_chat(ours, turns) == auto.apply_chat_template(turns)["input_ids"]
    assert Path("out/tokenizer.json").read_text() == Path("theirs/tokenizer.json").read_text()


def test_flags_beside_a_tokenizer_file_add_no_token():
    write_huggingface_tokenizer(byte_tokenizer(), Path("one"), ModelConfig(context=128))
    settings = json.loads(Path("one/tokenizer_config.json").read_text())
    flags = {"add_bos_token": True, "add_eos_token": True}
    write("one/tokenizer_config.json", json.dumps(settings | flags))
    expected = AutoTokenizer.from_pretrained("one").encode("ab")
    assert list(named_tokenizer("one").encode_prompt("ab")) == expected
