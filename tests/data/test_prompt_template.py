import json
import random

import pytest

import lm
from lm.data.formats.prompt_template import with_prompt_as_chat_template
from lm.data.template import Template, encode_input
from lm.exchange.models import find_model
from lm.tokenizer.bpe import byte_tokenizer
from lm.tokenizer.chat import encode_chat
from tests.helpers import MODERN, random_run
from tests.tokenizer.test_huggingface import family

PROMPTS = [
    "Q: {question}\nA: ",
    "{question}",
    "{{{{ 1 }}}} {{% if %}} {{# \"a\" 'b' \\n \\ é日\r\n\t{question} | {b.c} -}}}} {question}  ",
]
_PIECES = [*"ab \n\t\\\"'{}:,/é🙂", "{{ 2 }}", "{% raw %}", "\\n", "\\u005c", "  "]


def messages_for(template, count):
    """Texts, and JSON objects of its columns, all awkward."""
    draw = random.Random(0)

    def text():
        return "".join(draw.choices(_PIECES, k=draw.randrange(8)))

    for _ in range(count):
        yield f"{draw.choice('a ')}{text()}".replace("{", "a{", 1)
        columns = draw.sample(template.columns, draw.randint(1, len(template.columns)))
        cells = {column: text() for column in columns}
        yield json.dumps(cells, ensure_ascii=False, indent=draw.choice([None, 1]))
    yield ""


def user(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize("prompt", PROMPTS)
@pytest.mark.parametrize("for_encoder", [False, True])
def test_a_message_is_put_as_sampling_puts_an_input(prompt, for_encoder):
    template = Template(prompt=prompt, answer="{answer}")
    for plain in (byte_tokenizer(), family("llama")[1], family("metaspace")[1]):
        tokenizer = with_prompt_as_chat_template(plain, template, for_encoder)
        for text in messages_for(template, 12):
            if for_encoder and not template.prompt_for(text, strip=True):
                continue  # A translator refuses it.
            expected = [*encode_input(text, template, plain, for_encoder)]
            assert encode_chat(tokenizer, user(text)) == expected + [plain.eos] * for_encoder


@pytest.mark.parametrize(
    "text", ['{"question": 1}', "{'question': 'a'}", '{"question": "\\u00e9"}']
)
def test_cells_that_jinja_cannot_read_are_refused(text):
    for prompt in PROMPTS:
        tokenizer = with_prompt_as_chat_template(byte_tokenizer(), Template(prompt=prompt))
        with pytest.raises(lm.UserError, match="JSON object of strings"):
            encode_chat(tokenizer, user(text))


def test_earlier_turns_are_written_as_examples_were():
    tokenizer = with_prompt_as_chat_template(family("llama")[1], Template(prompt=PROMPTS[0]))
    turns = [{"role": "system", "content": "Be brief."}, *user("a")]
    turns += [{"role": "assistant", "content": "b"}, *user("c")]
    text = tokenizer.decode(encode_chat(tokenizer, turns))
    assert text == "<s>Be brief.\n\nQ: a\nA: b</s><s>Q: c\nA:"
    with pytest.raises(lm.UserError, match="only system, user and assistant"):
        encode_chat(tokenizer, [{"role": "tool", "content": "a"}])


def test_a_prompt_that_spells_a_special_token_as_text_is_refused():
    template = Template(prompt="{question}<|endoftext|>")
    random_run("run", MODERN, byte_tokenizer(), template=template)
    with pytest.raises(lm.UserError, match="as plain text"):
        encode_chat(find_model("run").tokenizer, user("a"))
    with pytest.raises(lm.UserError, match="as plain text"):
        lm.export("run", "model.gguf")
