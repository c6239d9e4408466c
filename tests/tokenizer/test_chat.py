"""Chat templates and end ids. `tests/parity/test_chat_models.py` compares with Transformers."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from lm.config.model import ModelConfig
from lm.errors import UserError
from lm.tokenizer.base import FILE_NAME, Metadata
from lm.tokenizer.bpe import byte_tokenizer
from lm.tokenizer.bytelevel import GPT2_PATTERN
from lm.tokenizer.chat import encode_chat
from lm.tokenizer.export import write_huggingface_tokenizer
from lm.tokenizer.huggingface import read_huggingface_tokenizer
from lm.tokenizer.replies import encode_replies
from lm.tokenizer.stored import load_tokenizer
from tests.helpers import prepare, write
from tests.tokenizer.test_huggingface import family

END, TURN, THINK = 256, 257, 258
TEMPLATE = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}<|endoftext|>"


def chat_tokenizer(template=TEMPLATE):
    plain = byte_tokenizer()
    return replace(
        plain,
        kind="bpe",
        pattern=GPT2_PATTERN,
        tokens=(*plain.tokens, b"<turn>", b"<think>"),
        special=frozenset([END, TURN, THINK]),
        added=frozenset([TURN, THINK]),
        metadata=Metadata((TURN,), {"eos_token": TURN}, frozenset([THINK]), template),
    )


def said(content, template=TEMPLATE):
    return encode_chat(chat_tokenizer(template), [{"role": "user", "content": content}])


@pytest.mark.parametrize("text", ["hi", "<turn>", "<<turn><|endoftext|>>", "\U000f0000<turn>"])
def test_the_template_writes_special_tokens_and_a_message_cannot(text):
    assert said(text) == [*text.encode(), TURN, END]


def test_an_added_token_that_is_not_special_is_a_word_like_any_other():
    assert said("a<think>") == [*b"a", THINK, TURN, END]


def test_filters_do_not_turn_a_message_into_special_tokens():
    for filters in ("trim | tojson", "trim | tojson(ensure_ascii=true)"):
        assert said(" <turn> ", f"{{{{ messages[0].content | {filters} }}}}") == [*b'"<turn>"']


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("\n{% if %}", "not valid Jinja, at line 2"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ dict.clear(messages[0]) }}", "has no attribute 'clear'"),
        ("{% set _ = namespace(__html__=1) %}", "unsafe"),
        ("{% set n = namespace() %}{% set n._x = 1 %}", "unsafe"),
        ("{{ messages | length }}", "leave out turn 1, whose role is 'user'"),
    ],
)
def test_a_template_that_fails_is_explained(template, message):
    with pytest.raises(UserError, match=message):
        said("hi", template)


@pytest.mark.parametrize("messages", [[], ["hi"], [{"role": "user"}], "hi"])
def test_what_is_no_conversation_is_refused(messages):
    with pytest.raises(UserError, match="A conversation is a list"):
        encode_chat(chat_tokenizer(), messages)


def test_a_template_gets_only_plain_data_and_keeps_dict_and_namespace():
    template = (
        "{% set n = namespace(self=dict(a=1)) %}{{ n.self.a }}{{ dict.fromkeys('b') | join }}"
    )
    assert said("c", template + "{{ messages[0].content }}") == [*b"1bc"]
    with pytest.raises(UserError, match="only what JSON can"):
        encode_chat(chat_tokenizer(), [{"role": "user", "content": "hi", "file": Path()}])


def test_metadata_is_stored_and_exported_but_is_no_part_of_the_fingerprint():
    ours = chat_tokenizer()
    assert ours.fingerprint == replace(ours, metadata=Metadata()).fingerprint
    ours.save(Path())
    assert load_tokenizer(Path()).metadata == ours.metadata
    write_huggingface_tokenizer(ours, Path("out"), ModelConfig(context=64))
    named = {"eos_token": TURN, "pad_token": END}
    assert read_huggingface_tokenizer(Path("out")).metadata == replace(ours.metadata, named=named)
    write(FILE_NAME, json.dumps(json.loads(Path(FILE_NAME).read_text()) | {"ends": [999]}))
    with pytest.raises(UserError, match="ends has the id 999"):
        load_tokenizer(Path())


def test_end_ids_and_templates_are_read_from_every_place():
    write_huggingface_tokenizer(chat_tokenizer("from the file"), Path(), ModelConfig(context=64))
    listed = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": "listed"}]
    settings = {"eos_token": {"content": "<turn>"}, "chat_template": listed}
    write("tokenizer_config.json", json.dumps(settings))
    write("config.json", '{"eos_token_id": 5}')
    write("generation_config.json", f'{{"eos_token_id": [6, {TURN}]}}')
    ours = read_huggingface_tokenizer(Path())
    assert (ours.eos, ours.end_ids, ours.chat_template) == (
        TURN,
        {5, 6, TURN, END},
        "from the file",
    )
    Path("chat_template.jinja").unlink()
    assert read_huggingface_tokenizer(Path()).chat_template == "listed"


def test_a_store_that_two_models_share_gives_each_its_own_metadata():
    write("a.txt", "the cat " * 9)
    stores = []
    for name in ("one", "two"):
        chat_tokenizer(name).save(Path(name))
        stores.append(prepare("a.txt", tokenizer=name))
    stores.append(prepare(stores[0].folder, tokenizer="two"))
    assert len({store.folder for store in stores}) == 1
    assert [store.tokenizer.chat_template for store in stores] == ["one", "two", "two"]


@pytest.mark.parametrize("name", ["llama2", "normalized", "metaspace", "unigram"])
def test_a_reply_under_sentencepiece_is_its_words_and_the_end_token(name):
    template = "{{ messages[0].content }}.{{ messages[1].content + eos_token if messages[1:] }}"
    tokenizer = family(name)[1].with_metadata(chat_template=template)
    turns = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": " sat"}]
    [(prompt, reply)] = encode_replies(tokenizer, turns, [1])
    assert prompt + reply == [*tokenizer.encode("the cat. sat"), tokenizer.eos]
