"""GGUF files as the gguf package reads them. tests/parity/test_llama_cpp.py runs them."""

import errno
import json
import os
import resource
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest

import lm
from lm.config.model import ModelConfig
from lm.config.presets import presets
from lm.exchange.gguf import export
from lm.exchange.gguf.layout import architecture_for
from lm.exchange.models import StoredModel
from lm.objectives.settings import load_config
from lm.tokenizer.base import Metadata
from lm.tokenizer.bpe import byte_tokenizer, with_end_of_text
from lm.tokenizer.bytelevel import GPT2_PATTERN
from tests.helpers import GPT2, MODERN, finish, random_parameters, start, write
from tests.tokenizer.test_huggingface import FAMILIES, family

BYTES = byte_tokenizer()
NEOX_SIZES = {"kv_heads": None, "head_size": None}


def changed(model, **changes):
    return ModelConfig(**model.model_dump() | changes)


def stored(config=MODERN, tokenizer=BYTES, parameters=None, name="mine"):
    return StoredModel(
        name, config, tokenizer, lambda _: (None, parameters or random_parameters(config)), None
    )


def exported(model, quantize=None):
    export.write_gguf(model, Path("model.gguf"), quantize)
    reader = gguf.GGUFReader("model.gguf")
    settings = {key: field.contents() for key, field in reader.fields.items()}
    return settings, {tensor.name: tensor for tensor in reader.tensors}


def test_every_preset_that_continues_text_but_2017s_has_an_architecture():
    models = {name: load_config(name).model for name in presets()}
    with pytest.raises(lm.UserError, match="transformer-2017 layout"):
        architecture_for(models.pop("transformer-2017"))
    for name in ("translator", "translator-long", "transformer-base"):
        with pytest.raises(lm.UserError, match="runs no Marian"):
            architecture_for(models.pop(name))
    for name in ("bert-small", "bert-base", "xlnet-small"):
        with pytest.raises(lm.UserError, match="only for models that continue text"):
            architecture_for(models.pop(name))
    assert {architecture_for(model).name for model in models.values()} == {"gpt2", "qwen3"}


@pytest.mark.parametrize("name", FAMILIES)
def test_the_merges_are_those_that_the_tokenizer_was_trained_with(name):
    theirs, ours = family(name)
    settings, _ = exported(stored(changed(MODERN, vocab_size=ours.vocab_size), ours))
    merges = json.loads(theirs.to_str())["model"]["merges"]
    assert settings["tokenizer.ggml.merges"] == [" ".join(pair) for pair in merges]
    tokens = [theirs.id_to_token(i) for i in range(theirs.get_vocab_size())]
    assert settings["tokenizer.ggml.tokens"] == tokens
    assert settings["tokenizer.ggml.add_bos_token"] == (name == "llama")


def test_q8_0_pads_the_mlp_and_leaves_other_ragged_rows_in_float32(caplog):
    model = stored(changed(MODERN, vocab_size=264))  # The MLP and the heads are 48 wide.
    settings, tensors = exported(model, "q8_0")
    assert settings["qwen3.feed_forward_length"] == 64 and "2 tensors of 16 stay" in caplog.text
    assert tensors["blk.0.attn_output.weight"].tensor_type.name == "F32"
    assert list(tensors["output.weight"].shape) == [32, 257]
    down = tensors["blk.1.ffn_down.weight"]
    found = gguf.dequantize(down.data, down.tensor_type)
    expected = model.read_parameters()["blocks.1.feed_forward.down.kernel"].T
    assert down.tensor_type.name == "Q8_0" and not found[:, 48:].any()
    assert np.abs(found[:, :48] - expected).max() < np.abs(expected).max() / 200


def test_a_tied_head_is_stored_once_and_positions_are_not_quantized():
    _, tensors = exported(stored(GPT2), "q8_0")
    assert "output.weight" not in tensors
    types = [tensors[f"{table}_embd.weight"].tensor_type.name for table in ("token", "position")]
    assert types == ["Q8_0", "F32"]


def test_that_llama_cpp_does_not_normalise_is_said(caplog):
    exported(stored(tokenizer=replace(BYTES, normalizer="NFC")))
    assert "NFC form" in caplog.text


@pytest.mark.parametrize(
    ("changes", "tokenizer", "message"),
    [
        ({"activation": "relu"}, BYTES, "model.activation=relu"),
        ({"qkv_bias": True}, BYTES, "qk_norm and biases"),
        (
            {"norm": "layer", "qk_norm": False, "activation": "relu", **NEOX_SIZES},
            BYTES,
            "gptneox.*activation=relu",
        ),
        ({"rope_scaling": "llama3", "rope_original_context": 8}, BYTES, "rope_scaling=llama3"),
        ({}, replace(BYTES, kind="bpe"), "Only lm can split text"),
        ({}, replace(BYTES, metadata=Metadata(ends=tuple(b"abcd"))), "run past 'd'"),
        ({}, with_end_of_text("bpe", GPT2_PATTERN, [b"a", b"b", b"aba"]), "such as 'aba'"),
        ({}, family("unigram")[1], "cannot run this unigram"),
        ({}, family("prefix space")[1], "lstrip for the token '<tag>'"),
        ({}, family("metaspace")[1], "space after each special"),
        ({}, replace(BYTES, prefix=(1, 2)), "2 tokens before each text"),
    ],
)
def test_what_llama_cpp_cannot_run_is_refused_before_any_work(changes, tokenizer, message):
    model = replace(stored(changed(MODERN, vocab_size=400, **changes), tokenizer), read=pytest.fail)
    with pytest.raises(lm.UserError, match=message):
        exported(model)
    assert not os.listdir()


def test_ids_with_no_embedding_are_left_out_unless_no_end_token_remains():
    padded = replace(
        BYTES,
        tokens=(*BYTES.tokens, b"<pad>"),
        special=frozenset([256, 257]),
        added=frozenset([257]),
        metadata=Metadata(ends=(257,), named={"bos_token": 257}),
    )
    with pytest.raises(lm.UserError, match="no embedding for its end token"):
        exported(stored(changed(MODERN, vocab_size=256), padded))
    settings, tensors = exported(stored(MODERN, padded))
    assert len(settings["tokenizer.ggml.tokens"]) == len(tensors["token_embd.weight"].data) == 257
    assert [settings[f"tokenizer.ggml.{name}_token_id"] for name in ("bos", "eos")] == [256, 256]


def test_weights_that_are_not_numbers_are_refused():
    parameters = random_parameters(MODERN)
    parameters["final_norm.scale"][3] = np.nan
    with pytest.raises(lm.UserError, match=r"NaN or infinite weights, in final_norm\.scale"):
        exported(stored(parameters=parameters), "q8_0")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("taken.gguf", {}, "exists"),
        ("folder.gguf", {}, "exists"),
        ("dangling.gguf", {}, "exists"),
        ("taken.gguf/new.gguf", {}, "no folder that you may write in"),
        ("new", {"quantize": "q8_0"}, "ends in .gguf"),
        ("new.gguf", {"quantize": "q4_k_m"}, "q8_0"),
        ("new.gguf", {"quantize": ""}, "q8_0"),
        ("new.gguf", {"results": "results"}, "model card"),
    ],
)
def test_a_bad_request_is_refused_before_the_model_is_opened(name, options, message):
    taken = write("taken.gguf", "mine")
    Path("folder.gguf").mkdir()
    Path("dangling.gguf").symlink_to("nowhere")
    with pytest.raises(lm.UserError, match=message):
        lm.export("runs/none", name, **options)
    assert taken.read_text() == "mine" and len(os.listdir()) == 3


def test_a_file_that_appears_meanwhile_is_kept():
    def read(_):
        write("model.gguf", "mine")
        return None, random_parameters(MODERN)

    with pytest.raises(lm.UserError, match="exists"):
        exported(replace(stored(), read=read))
    assert os.listdir() == ["model.gguf"] and Path("model.gguf").read_text() == "mine"


@pytest.mark.parametrize("share", [0.01, 0.5, 0.9999])
def test_a_write_that_fails_leaves_nothing(share):
    model, limits = stored(), resource.getrlimit(resource.RLIMIT_FSIZE)
    export.write_gguf(model, Path("whole.gguf"), None)
    with pytest.raises(lm.UserError, match=f"model.gguf: {os.strerror(errno.EFBIG)}"):
        room = int(share * Path("whole.gguf").stat().st_size)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            exported(model)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir() == ["whole.gguf"]


def test_the_next_export_removes_what_a_killed_one_left(trained_run):
    write(".a[1].GGUF.0123abcd.tmp", "half")
    write(".b.gguf.0123abcd.tmp", "another export's")
    file = lm.export(model=trained_run, folder="a[1].GGUF")
    assert sorted(os.listdir()) == [".b.gguf.0123abcd.tmp", "a[1].GGUF"]
    assert gguf.GGUFReader(file).fields["general.name"].contents() == "mine"


@pytest.mark.slow
def test_the_command_makes_missing_folders(trained_run):
    out, _ = finish(start("lm", "export", trained_run, "new/my model.gguf", "--quantize", "Q8_0"))
    assert "llama-completion --model 'new/my model.gguf'" in out
    file_type = gguf.GGUFReader("new/my model.gguf").fields["general.file_type"].contents()
    assert file_type == gguf.LlamaFileType.MOSTLY_Q8_0
