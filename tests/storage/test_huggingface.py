import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from lm.errors import UserError
from lm.storage.huggingface import read_config, read_weights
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


@pytest.mark.parametrize(
    "extra",
    [
        {"n_special": 0, "predict_special_tokens": True},  # as gpt2-medium has
        {"repetition_penalty": 1.2, "no_repeat_ngram_size": 3, "bad_words_ids": [[1]]},
        {"finetuning_task": "poems", "trained_by": {"tool": "ours"}, "is_causal": True},
    ],
)
def test_keys_that_transformers_never_reads_change_nothing(extra):
    write("config.json", json.dumps(CONFIG))
    plain = read_config(Path())
    write("config.json", json.dumps(CONFIG | extra))
    assert read_config(Path()) == plain


def test_what_only_other_code_would_read_is_named_in_a_warning(caplog):
    plain = imported(their_tensors())
    np.testing.assert_equal(imported(auto_map={"AutoModel": "code.Model"}, logit_cap=30), plain)
    assert "sets auto_map, logit_cap" in caplog.text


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
