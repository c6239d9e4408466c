import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from lm.errors import UserError
from lm.exchange.hf.config_json import check_spare_keys, read_config, read_config_and_rest
from lm.exchange.hf.generation_config import read_generation
from lm.exchange.hf.weight_files import read_weights
from lm.exchange.models import find_model
from tests.helpers import write

CONFIG = {
    "model_type": "gpt2",
    "n_layer": 1,
    "n_embd": 8,
    "n_head": 2,
    "n_positions": 4,
    "vocab_size": 5,
}
LAYERS = {"attn.c_attn": (8, 24), "attn.c_proj": (8, 8), "mlp.c_fc": (8, 32), "mlp.c_proj": (32, 8)}
SHAPES = {f"h.0.{n}": s for n, s in (LAYERS | {"ln_1": (8,), "ln_2": (8,)}).items()} | {
    "ln_f": (8,)
}


def their_tensors():
    shapes = {"wte.weight": (5, 8), "wpe.weight": (4, 8), "h.0.attn.bias": (1, 1, 4, 4)}
    for name, shape in SHAPES.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    random = np.random.default_rng(0)
    return {name: random.integers(-99, 99, shape).astype("f4") for name, shape in shapes.items()}


def imported(tensors=None, **changes):
    write("config.json", json.dumps(CONFIG | changes))
    if tensors:
        save_file(tensors, "model.safetensors")
    return read_weights(Path(), read_config(Path()))


def test_prefixes_shards_and_bfloat16_give_the_same_weights():
    tensors = their_tensors()
    plain = imported(tensors)
    assert np.array_equal(
        plain["blocks.0.attention.key.bias"], tensors["h.0.attn.c_attn.bias"][8:16]
    )

    shards = {f"transformer.{name}": f"part{n % 2}.safetensors" for n, name in enumerate(tensors)}
    for file in set(shards.values()):
        names = [name for name in shards if shards[name] == file]
        save_file({n: tensors[n.partition(".")[2]].astype(ml_dtypes.bfloat16) for n in names}, file)
    write("model.safetensors.index.json", json.dumps({"weight_map": shards}))
    Path("model.safetensors").unlink()
    np.testing.assert_equal(imported(), plain)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "roberta"}, "roberta"),
        ({"activation_function": "gelu"}, "activation_function"),
        ({"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"is_causal": False}, "is_causal"),
        ({"num_hidden_layers": 2}, r"blocks\.1.*missing"),
        ({"n_layer": 2}, r"blocks\.1.*missing"),
        ({"n_positions": 9}, r"\(4, 8\).*\(9, 8\)"),
    ],
)
def test_what_cannot_be_expressed_is_refused_by_name(changes, message):
    with pytest.raises(UserError, match=message):
        imported(their_tensors(), **changes)


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("llama", "rope_scaling", {"rope_type": "llama3", "factor": 8}),
        ("llama", "rope_scaling", {"type": "linear"}),
        ("llama", "rope_scaling", "linear"),
        ("llama", "rope_parameters", {"rope_type": "longrope", "rope_theta": 5.0}),
        ("llama", "rope_parameters", {"full_attention": {"rope_theta": 5.0}}),
        ("llama", "rope_scaling", {"type": "yarn", "original_max_position_embeddings": 0}),
        ("llama", "sliding_window", 100),
        ("qwen2", "use_sliding_window", True),
        ("llama", "hidden_act", "gelu"),
        ("gpt_neox", "attention_bias", False),
        ("gpt_neox", "hidden_act", "mish"),
        ("llama", "quantization_config", {"bits": 4}),
        ("qwen3", "use_sliding_window", True),
        ("qwen3", "layer_types", ["sliding_attention"]),
    ],
)
def test_modern_settings_that_we_lack_are_refused_by_name(kind, key, value):
    plain = {"model_type": kind, "rope_parameters": {"rope_type": "default", "rope_theta": 5.0}}
    write("config.json", json.dumps(plain))
    assert read_config(Path()).rope_theta == 5
    write("config.json", json.dumps(plain | {key: value}))
    with pytest.raises(UserError, match=key):
        read_config(Path())


def judged(keys):
    write("config.json", json.dumps(keys))
    config, rest = read_config_and_rest(Path())
    check_spare_keys(rest, config, Path("config.json"))
    return config


@pytest.mark.parametrize(
    ("kind", "extra"),
    [
        ("gpt2", {"n_special": 0, "predict_special_tokens": True, "attn_pdrop": 0.1}),
        ("gpt2", {"repetition_penalty": 1.2, "no_repeat_ngram_size": 3, "bad_words_ids": [[1]]}),
        ("gpt2", {"finetuning_task": "poems", "trained_by": {"tool": "ours"}, "is_causal": True}),
        ("llama", {"is_llama_config": True, "rope_interleaved": False, "pretraining_tp": 2}),
        ("llama", {"partial_rotary_factor": 1.0, "logit_scale": 1, "logit_cap": None}),
        ("qwen2", {"max_window_layers": 21, "sliding_window": 8, "use_mrope": False}),
        ("gpt_neox", {"rope_theta": 10_000, "partial_rotary_factor": 0.25, "hidden_dropout": 0.1}),
        ("bert", {"directionality": "bidi", "pooler_num_fc_layers": 3, "hidden_act": "gelu"}),
        ("marian", {"num_hidden_layers": 12, "static_position_embeddings": True}),
        ("marian", {"extra_pos_embeddings": 58101, "normalize_before": False}),
        ("xlnet", {"untie_r": True, "d_head": 64, "summary_activation": "tanh", "clamp_len": -1}),
    ],
)
def test_harmless_keys_change_nothing(kind, extra):
    assert judged({"model_type": kind} | extra) == judged({"model_type": kind})


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("gpt2", "auto_map", {"AutoModel": "code.Model"}),
        ("gpt2", "logit_cap", 30),
        ("gpt2", "rope_theta", 500),
        ("gpt2", "transformers_weights", "other.safetensors"),
        ("gpt2", "configuration_files", ["config.5.0.0.json"]),
        ("llama", "final_logit_softcapping", 30.0),
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "rope_parameters", {"partial_rotary_factor": 0.5}),
        ("llama", "rope_scaling", {"type": "linear", "factor": 2, "mrope_section": [8, 8]}),
        ("llama", "rope_interleaved", True),
        ("llama", "residual_multiplier", 0.22),
        ("llama", "scale_emb", 12),
        ("llama", "quantization", {"bits": 4}),
        ("qwen2", "num_experts", 8),
        ("gpt_neox", "partial_rotary_factor", 0.5),
        ("gpt_neox", "head_dim", 16),
        ("marian", "normalize_before", True),
        ("marian", "num_hidden_layers", 3),
        ("xlnet", "n_token", 9),
    ],
)
def test_a_key_that_describes_another_model_is_refused(kind, key, value):
    named = "partial_rotary_factor" if key == "rope_parameters" else key
    with pytest.raises(UserError, match=f"sets {named}"):
        judged({"model_type": kind, key: value})


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ({"temperature": 0.1, "num_beams": 4, "max_length": 512, "min_length": 0}, {}),
        ({"pad_token_id": 7, "bad_words_ids": [[7]], "forced_eos_token_id": 0}, {}),
        ({"repetition_penalty": 1.1, "typical_p": 1.0}, {"repetition_penalty": 1.1}),
        ({"do_sample": True, "top_k": 20, "stop_strings": "."}, {"top_k": 20, "stop": ["."]}),
    ],
)
def test_generation_settings_are_applied_or_harmless(keys, options):
    write("config.json", json.dumps(CONFIG | keys))
    assert read_generation(Path()).defaults() == {"stop": []} | options
    write("generation_config.json", "{}")
    assert read_generation(Path()).defaults() == {"stop": []}


@pytest.mark.parametrize(
    "keys",
    [
        {"forced_bos_token_id": 0},
        {"suppress_tokens": [3]},
        {"bad_words_ids": [[3]]},
        {"no_repeat_ngram_size": 3},
        {"repetition_penalty": "high"},
        {"a_later_filter": 0.5},
    ],
)
def test_other_generation_settings_are_refused(keys):
    write("generation_config.json", json.dumps(keys))
    with pytest.raises(UserError, match=next(iter(keys))):
        read_generation(Path()).defaults()


@pytest.mark.parametrize(
    "file",
    [
        "adapter_config.json",
        "custom_generate/generate.py",
        "additional_chat_templates/default.jinja",
    ],
)
def test_a_file_that_transformers_would_apply_is_refused(file):
    write("theirs/config.json", json.dumps(CONFIG))
    write(f"theirs/{file}", "{}")
    with pytest.raises(UserError, match=f"has {file}"):
        find_model("theirs")


def test_a_window_is_refused_only_if_it_hides_a_token():
    def read(**keys):
        write("config.json", json.dumps({"max_position_embeddings": 5000} | keys))
        return read_config(Path())

    assert read(model_type="mistral", sliding_window=None).kv_heads == 8
    assert read(model_type="mistral", sliding_window=5000).context == 5000
    assert read(model_type="qwen2", use_sliding_window=True, max_window_layers=32).qkv_bias
    with pytest.raises(UserError, match=r"sliding_window to 4096.* 5,000 tokens"):
        read(model_type="mistral")


def test_an_import_sets_no_key_that_it_does_not_need():
    """Cached answers are filed under the settings that differ from the defaults."""
    write("config.json", '{"model_type": "llama", "mlp_bias": false, "rope_scaling": null}')
    assert set(read_config(Path()).model_dump(exclude_defaults=True)) == {
        *("layers", "width", "heads", "hidden", "context", "vocab_size", "positions", "norm"),
        *("norm_eps", "activation", "bias", "tied_head"),
    }


def test_tensors_that_the_config_does_not_explain_are_refused():
    tensors = their_tensors()
    with pytest.raises(UserError, match=r"lm_head\.bias"):
        imported(tensors | {"lm_head.bias": tensors["ln_f.bias"]})
    with pytest.raises(UserError, match="int8"):
        imported(tensors | {"ln_f.bias": tensors["ln_f.bias"].astype("int8")})


def test_pickles_and_damaged_files_are_refused():
    write("pytorch_model.bin", b"anything")
    with pytest.raises(UserError, match="never unpickles"):
        imported()
    write("model.safetensors", b"cut short")
    with pytest.raises(UserError, match="damaged"):
        imported()
