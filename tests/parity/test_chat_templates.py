"""Each reply is learned after sampling's own prompt, under every template that `trl` ships."""

import random
import re
from dataclasses import replace
from importlib.metadata import distribution
from itertools import product
from pathlib import Path

import jinja2
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from lm.config.data import DataConfig
from lm.data.formats.answer_columns import ChatExample
from lm.data.formats.answers import Answers
from lm.errors import UserError
from lm.tokenizer.base import Metadata
from lm.tokenizer.bpe import byte_tokenizer
from lm.tokenizer.chat import encode_chat
from lm.tokenizer.replies import with_chat_template

TEMPLATES = sorted(Path(distribution("trl").locate_file("trl/chat_templates")).glob("*.jinja"))
SPECIAL = re.compile(r"<[|｜][\w▁]+[|｜]>|<\|turn>|<turn\|>|<(?:start|end)_of_\w+>|\[/?INST\]")
NAMES = {"bos_token": "<s>", "eos_token": "</s>"}


def tokenizer_for(template):
    """Bytes, and the template's marks as tokens. As a base model's, it knows no end of a turn."""
    plain = byte_tokenizer()
    marks = sorted(set(SPECIAL.findall(template)) - {"<|endoftext|>"})
    added = [*NAMES.values(), "<think>", "</think>", *marks]
    ids = frozenset(range(257, 257 + len(added)))
    metadata = Metadata(
        (258,), {"bos_token": 257, "eos_token": 258}, frozenset([259, 260]), template
    )
    tokens = (*plain.tokens, *map(str.encode, added))
    return replace(plain, tokens=tokens, special=ids | {256}, added=ids, metadata=metadata)


def conversations(seed):
    """With and without a system turn, of one to three replies, with reasoning in either form."""
    rng = random.Random(seed)

    def words(kind, n):
        return f"{kind}{n} " + rng.choice(["é日", "a\n\nb", '"x" {y}', "1 < 2."])

    for has_system, replies, reasoning in product([0, 1], [1, 2, 3], [None, "field", "inline"]):
        turns = [{"role": "system", "content": words("Rule", 0)}] * has_system
        said = []
        for n in range(replies):
            answer, why = words("Answer", n), words("Why", n) if reasoning else ""
            reply = {"role": "assistant", "content": answer}
            if reasoning == "field":
                reply["reasoning_content"] = why
            elif reasoning == "inline":
                reply["content"] = f"<think>\n{why}\n</think>\n\n{answer}"
            turns += [{"role": "user", "content": words("Question", n)}, reply]
            said.append((why, answer))
        yield turns, said, reasoning


def transformers_text(template, turns, is_prompt):
    options = {"chat_template": template, "add_generation_prompt": is_prompt, **NAMES}
    return render_jinja_template([turns], **options)[0][0]


def is_beyond_the_template(template, turns, said):
    """Whether Transformers fails on the turns, loses a text, or prompts for a reply otherwise."""
    try:
        prompt = transformers_text(template, turns[:-1], True)
        whole = transformers_text(template, turns, False)
    except jinja2.TemplateError:
        return True
    if any(turn["content"] not in prompt for turn in turns if turn["role"] != "assistant"):
        return True
    why, _ = said[-1]
    if not why or prompt.rstrip().endswith("<think>"):
        return False
    is_closed = prompt.rstrip().endswith(("</think>", "<channel|>"))
    return is_closed or ("reasoning_content" in turns[-1] and why not in whole)


def test_there_are_templates_to_test():
    assert len(TEMPLATES) > 100


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_each_reply_follows_the_prompt_that_sampling_gives(path):
    original = path.read_text("utf-8")
    if path.stem.startswith(("idefics", "llava", "smolvlm")) and "v2" not in path.stem:
        with pytest.raises(UserError, match="chat template"):  # These take only lists of parts.
            encode_chat(tokenizer_for(original), [{"role": "user", "content": "Hello"}])
        return
    tokenizer = with_chat_template(tokenizer_for(original))
    template, taught = tokenizer.chat_template, 0
    for turns, said, reasoning in conversations(path.stem):
        places = [n for n, turn in enumerate(turns) if turn["role"] == "assistant"]
        try:
            example = ChatExample("", list, "", messages=turns, learned=places)
            records = Answers(DataConfig()).encode(example, tokenizer)
        except UserError:
            assert is_beyond_the_template(template, turns, said), turns
            continue
        taught += 1
        spans = [(record.tokens, *span) for record in records for span in record.answers()]
        for n, (why, answer), (ids, start, end) in zip(places, said, spans, strict=True):
            assert ids[:start].tolist() == encode_chat(tokenizer, turns[:n])
            prompt, reply = tokenizer.decode(ids[:start]), tokenizer.decode(ids[start:end])
            assert prompt == transformers_text(template, turns[:n], True)
            assert reply.count(answer) == 1 and why in reply.partition(answer)[0]
            assert "Question" not in reply and "Rule" not in reply
            stops = [int(i) in tokenizer.end_ids for i in ids[start:end]]
            assert stops[-1] and not any(stops[:-1])

            opens = prompt.rstrip().endswith("<think>") + reply.count("<think>")
            assert opens == reply.count("</think>") <= 1
            whole = transformers_text(template, turns[: n + 1], False)
            is_closed = not opens or "</think>" in whole.removeprefix(prompt)
            if whole.startswith(prompt) and why in whole and is_closed and reasoning != "inline":
                assert whole.startswith(prompt + reply.removesuffix("</s>"))
    assert taught >= 3
