import os
import re
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt

import lm
from lm.data.template import Template
from lm.exchange import destination
from lm.exchange.hf.families import exportable_as
from lm.exchange.models import find_model
from lm.objectives.settings import load_config
from lm.reports.card import model_card
from lm.tokenizer.bpe import byte_tokenizer
from lm.tokenizer.chat import encode_chat
from tests import reference
from tests.data.test_prompt_template import user
from tests.helpers import GPT2, MODERN, random_run, snapshot, write, write_rows


@pytest.mark.slow
def test_an_export_gives_the_same_text_and_its_card_has_only_its_own_scores(trained_run):
    write_rows("data/lambada/test.jsonl", [{"text": "the cat sat"}, {"text": "a dog ran"}])
    earlier = trained_run / "checkpoints/20"
    lm.evaluate([earlier, trained_run], "lambada", data_dir="data", out="results")
    folder = lm.export(trained_run, "out")
    texts = {lm.load(m).generate("the", temperature=0, max_tokens=9) for m in (folder, trained_run)}
    assert len(texts) == 1
    card = (folder / "README.md").read_text("utf-8")
    assert "40 of 40 steps" in card and 'optimizer.name = "muon"' in card
    assert "corpus.txt" in card and str(trained_run.parent) not in card
    assert "Validation loss" in card and "  mine  " in card and "  20  " not in card
    lm.evaluate(trained_run, "lambada", demo=True, out="demo")
    with pytest.raises(lm.UserError, match="no scores of these weights"):
        lm.export(trained_run, "other", results="demo")


@pytest.mark.parametrize("model", [GPT2, MODERN], ids=["tied", "untied"])
def test_an_export_keeps_the_template_and_folds_an_embedding_norm_into_the_table(model):
    model = model.model_copy(update={"embedding_norm": True})
    template = Template(prompt="Q: {question}\nA: ", answer="{answer}", sample="held out")
    parameters = random_run("run", model, byte_tokenizer(), template=template)
    copy = find_model(lm.export("run", "out"))
    found = reference.logits(copy.config, copy.read_parameters(), range(9))
    np.testing.assert_allclose(found, reference.logits(model, parameters, range(9)), atol=1e-4)
    assert copy.template == template.model_copy(update={"sample": ""})
    assert not any(b"held out" in content for content in snapshot("out").values())
    assert bytes(encode_chat(copy.tokenizer, user("Why?"))) == b"Q: Why?\nA: "


def test_names_and_labels_in_the_card_stay_text():
    name = "<b>[x](y)*z*\x1b[2J\x9b\r\n```\n# a\n---\nlicense: mit"
    model = GPT2.model_copy(update={"labels": (name, "other")})
    random_run(name, model, byte_tokenizer(), sources=[name])
    card = model_card(find_model(name), 1, [])
    _, front, body = card.split("---\n", 2)
    assert "license" not in front and all(c.isprintable() or c == "\n" for c in card)
    page = MarkdownIt().render(body)
    assert set(re.findall(r"<(\w+)", page)) == {"h1", "h2", "p", "pre", "code"}
    assert page.count("<h1>") == 1 and page.count("&lt;b&gt;[x](y)*z*\\x1b[2J\\x9b") == 2


@pytest.mark.parametrize(
    ("model", "changes", "key"),
    [
        (GPT2, {"norm": "rms"}, "norm=rms"),
        (GPT2, {"kv_heads": 2}, "kv_heads=2"),
        (GPT2, {"head_size": 12}, "head_size=12"),
        (MODERN, {"activation": "gelu"}, "activation=gelu"),
        (MODERN, {"bias": True}, "bias=true"),
        (MODERN, {"similarity": "dot"}, "similarity=dot"),
        (MODERN, {"positions": "none"}, "positions=none"),
        (GPT2, {"norm_position": "post"}, "norm_position=post"),
        (GPT2, {"parallel_block": True}, "parallel_block=true"),
        (MODERN, {"rotary_fraction": 0.5}, "rotary_fraction=0.5"),
        (MODERN, {"mask": "window"}, "mask=window"),
        (MODERN, {"feed_forward": "moe"}, "feed_forward=moe"),
        (GPT2, {"scale_embeddings": True}, "scale_embeddings=true"),
        (MODERN, {"qk_norm": False, "heads": 6}, "heads=6"),
    ],
)
def test_what_no_stock_architecture_has_is_refused_by_name(model, changes, key):
    with pytest.raises(lm.UserError, match=f"model.{key}"):
        exportable_as(model.model_copy(update=changes))


def test_the_2017_preset_is_refused_by_name():
    with pytest.raises(
        lm.UserError, match=r"transformer-2017 layout.*pre in place of model\.norm_position"
    ):
        exportable_as(load_config("transformer-2017").model)


def test_an_export_that_reads_back_wrong_leaves_nothing(monkeypatch):
    random_run("run", MODERN, byte_tokenizer())
    save_file = destination.save_file

    def scrambling(tensors, *arguments, **options):
        tensors["model.norm.weight"] = tensors["model.norm.weight"][::-1].copy()
        save_file(tensors, *arguments, **options)

    monkeypatch.setattr(destination, "save_file", scrambling)
    with pytest.raises(lm.UserError, match="same logits"):
        lm.export("run", "out")
    assert os.listdir() == ["run"]


def test_a_folder_in_use_is_left_alone_and_an_empty_one_is_filled(trained_run):
    write("used/notes.txt", "mine")
    with pytest.raises(lm.UserError, match="not empty"):
        lm.export(trained_run, "used")
    Path("empty").mkdir()
    assert lm.load(lm.export(trained_run, "empty")).context == 64
