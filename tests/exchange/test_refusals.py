"""Each format refuses a setting that it does not hold, even one that it has never heard of."""

import os
from pathlib import Path

import pytest

import lm
from lm.config.model import ModelConfig
from lm.config.schema import Config
from lm.config.training import LoraConfig
from lm.exchange import peft
from lm.exchange.gguf.layout import architecture_for
from lm.exchange.hf.families import exportable_as
from lm.exchange.hf.families.gpt2 import Gpt2
from lm.model.lora import draw_adapters
from lm.runs.folder import RunFolder
from lm.runs.record import Base
from lm.tokenizer.bpe import byte_tokenizer
from tests.helpers import BERT, GPT2, MODERN, TRANSLATOR, XLNET, save_arrays

LLAMA = MODERN.model_copy(update={"qk_norm": False})
DECODERS = {
    "gpt2": GPT2,
    "llama": LLAMA,
    "qwen2": LLAMA.model_copy(update={"qkv_bias": True}),
    "qwen3": MODERN,
    "gpt_neox": GPT2.model_copy(update={"positions": "rotary", "tied_head": False}),
}
MODELS = DECODERS | {"marian": TRANSLATOR, "bert": BERT, "xlnet": XLNET}


class LaterConfig(ModelConfig):
    logit_cap: float = 0.0


@pytest.mark.parametrize("model_type", MODELS)
def test_a_new_setting_is_refused_unless_it_has_its_default(model_type):
    settings = MODELS[model_type].model_dump()
    assert exportable_as(LaterConfig(**settings)).model_type == model_type
    for export in (exportable_as, architecture_for) if model_type in DECODERS else (exportable_as,):
        with pytest.raises(lm.UserError, match=r"0\.0 in place of model\.logit_cap=30"):
            export(LaterConfig(**settings, logit_cap=30))
        with pytest.raises(lm.UserError, match=r"nothing like model\.moe\.experts=4"):
            export(ModelConfig(**settings, **{"moe.experts": 4}))


def test_settings_that_act_only_in_training_are_no_obstacle():
    changes = {"dropout": 0.1, "attention_dropout": 0.2, "zero_init": True, "head_std": 0.5}
    assert architecture_for(GPT2.model_copy(update=changes)).name == "gpt2"


def test_a_classifier_is_exported_whether_or_not_it_was_asked_for_a_head_for_tokens():
    classifier = GPT2.model_copy(update={"labels": ("no", "yes"), "lm_head": False})
    assert exportable_as(classifier).class_for(classifier) == "GPT2ForSequenceClassification"


def test_gguf_refuses_a_setting_that_only_the_folder_has_learned(monkeypatch):
    monkeypatch.setattr(Gpt2, "carried", Gpt2.carried | {"logit_cap"})
    model = LaterConfig(**GPT2.model_dump(), logit_cap=30)
    assert exportable_as(model).model_type == "gpt2"
    with pytest.raises(lm.UserError, match=r"llama\.cpp's gpt2 .*model\.logit_cap=30"):
        architecture_for(model)


@pytest.mark.parametrize(
    ("name", "options"), [("out", {}), ("out.gguf", {}), ("out", {"adapter": True})]
)
def test_no_export_of_a_run_drops_a_plug_ins_setting(name, options):
    model = ModelConfig(**GPT2.model_dump(), **{"mine.strength": 2})
    run = RunFolder(Path("run"))
    config = Config(model=model).changed({"train.init": "base", "lora.rank": 2})
    run.create(config, byte_tokenizer(), {}, base=Base(name="base", beside=None, fingerprint=""))
    save_arrays(run, 1, {"parameters": dict(draw_adapters(GPT2, config.lora, 0))})
    with pytest.raises(lm.UserError, match=r"model\.mine\.strength=2"):
        lm.export("run", name, **options)
    assert os.listdir() == ["run"]


def test_an_adapter_with_no_module_in_transformers_is_refused():
    config = Config(model=GPT2).changed({"train.init": "base", "lora.rank": 2})
    adapters = dict(draw_adapters(GPT2, LoraConfig(rank=2), 0))
    adapters["blocks.0.router.lora_a"] = adapters["blocks.0.attention.query.lora_a"]
    with pytest.raises(lm.UserError, match=r"no module for blocks\.0\.router"):
        peft._adapter_tensors(Gpt2(), config, adapters)


def test_an_adapter_for_pythia_takes_no_trained_rows():
    config = Config(model=MODELS["gpt_neox"])
    config = config.changed({"train.init": "base", "lora.rank": 2, "lora.tokens": [5]})
    with pytest.raises(lm.UserError, match=r"lora\.tokens.*Leave out --adapter"):
        exportable_as(config.model).peft_task(config)
