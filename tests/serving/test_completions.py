import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import openai
import pytest
from scipy.special import log_softmax

import lm
from lm.data.template import Template
from lm.inference.loaded import LoadedModel
from tests import reference
from tests.helpers import engine_of, make_engine, random_parameters
from tests.serving.running import CONFIG, random_model, serving
from tests.tokenizer.test_huggingface import family

MESSAGES = [{"role": "system", "content": "Be"}, {"role": "user", "content": "Hi"}]
SCHEMA = {
    "type": "object",
    "properties": {"é": {"type": "boolean"}, "n": {"enum": [1, 22, "猫"]}},
    "required": ["é", "n"],
    "additionalProperties": False,
}


def complete(served, prompt, **fields):
    return served.client.completions.create(model="toy", prompt=prompt, **fields)


def chat(served, messages=MESSAGES, **fields):
    return served.client.chat.completions.create(model="", messages=messages, **fields)


def true_logprobs(ids):
    return log_softmax(reference.logits(CONFIG, random_parameters(CONFIG), ids), axis=1)


def test_clients_that_arrive_at_random_get_what_sampling_gives(served, model):
    draw = random.Random(0)
    asked = [
        {
            "prompt": "ab"[n % 2] * draw.randint(1, 90),
            "max_tokens": draw.randint(1, 60),  # Some outgrow the context.
            "temperature": draw.choice([0, 0.7, 1.5]),
            "top_p": draw.choice([1, 0.8]),
            "seed": n,
            "own": {"top_k": draw.choice([0, 5, 100]), "repetition_penalty": draw.choice([1, 1.4])},
            "wait": draw.random() / 10,
        }
        for n in range(20)
    ]

    def ask(number):
        fields = dict(asked[number])
        time.sleep(fields.pop("wait"))
        fields["extra_body"] = fields.pop("own")
        if number % 2:
            return "".join(c.choices[0].text for c in complete(served, stream=True, **fields))
        return complete(served, **fields).choices[0].text

    with ThreadPoolExecutor(len(asked)) as threads:
        texts = list(threads.map(ask, range(len(asked))))
    for fields, text in zip(asked, texts, strict=True):
        del fields["wait"]
        assert text == model.generate(**fields.pop("own"), **fields)
    assert len(set(texts)) > 15


def test_choices_come_in_the_order_of_prompts_and_samples(served, model):
    answer = complete(served, ["one", "three"], n=2, seed=4, max_tokens=7, user="me", best_of=2)
    samples = model.sample(["one", "three"], num_samples=2, seed=4, max_tokens=7)
    assert [(c.index, c.text) for c in answer.choices] == list(enumerate(s.text for s in samples))
    assert {choice.finish_reason for choice in answer.choices} == {"length"}
    usage = answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (8, 28, 36)
    by_ids = complete(served, [list(b"one"), list(b"three")], n=2, seed=4, max_tokens=7)
    assert by_ids.choices == answer.choices
    unseeded = {complete(served, "one", temperature=9, max_tokens=7).choices[0].text for _ in "ab"}
    assert len(unseeded) == 2


def test_a_stream_holds_back_a_stop_string_and_ends_with_its_usage(served, model):
    fields = {"seed": 1, "max_tokens": 100, "temperature": 2}
    full = model.generate("x", **fields)
    stop = next(full[n : n + 2] for n in range(5, 90) if full[n : n + 2].isascii())
    options = {"include_usage": True}
    *chunks, last = complete(served, "x", stop=stop, stream=True, stream_options=options, **fields)
    assert "".join(chunk.choices[0].text for chunk in chunks) == full.split(stop)[0]
    reasons = [chunk.choices[0].finish_reason for chunk in chunks]
    assert reasons == [None] * (len(chunks) - 1) + ["stop"]
    [sample] = model.sample("x", stop=stop, **fields)
    assert last.choices == [] and last.usage.completion_tokens == len(sample.tokens)
    assert len({chunk.id for chunk in chunks}) == 1


def test_an_echo_scores_each_prompt_token_as_the_formulas_do(served):
    prompts = [list(b"a"), list("é is one".encode()), list(range(128))]
    answer = complete(served, prompts, echo=True, logprobs=3, max_tokens=1, temperature=0)
    for ids, choice in zip(prompts, answer.choices, strict=True):
        expected = true_logprobs(ids)
        targets = [*ids[1:], expected[-1].argmax()]
        found = choice.logprobs
        assert found.token_logprobs[0] is None and found.top_logprobs[0] is None
        assert found.token_logprobs[1:] == pytest.approx(
            expected[np.arange(len(ids)), targets], abs=1e-4
        )
        for row, token, logprob, top in zip(
            expected, targets, found.token_logprobs[1:], found.top_logprobs[1:], strict=True
        ):
            best = sorted(top.values(), reverse=True)
            assert best[:3] == pytest.approx(np.sort(row)[::-1][:3], abs=1e-4)
            assert logprob in best and (logprob == best[0]) == (token == row.argmax())
    second = answer.choices[1]
    assert second.text.startswith("é is one")
    assert second.logprobs.tokens[:3] == ["bytes:\\xc3", "bytes:\\xa9", " "]
    assert second.logprobs.text_offset[:4] == [0, 0, 1, 2]

    only = complete(served, "é is one", echo=True, logprobs=0, max_tokens=0)
    assert only.choices[0].text == "é is one" and only.usage.completion_tokens == 0
    assert only.choices[0].logprobs.token_logprobs[1:] == pytest.approx(
        second.logprobs.token_logprobs[1:-1], abs=1e-4
    )


@pytest.mark.parametrize("name", ["llama2", "unigram"])
def test_each_token_is_at_its_offset_under_a_tokenizer_that_changes_the_text(name):
    """One has a start token, one joins runs of spaces, and both put a space before a text."""
    tokenizer = family(name)[1]
    config = CONFIG.model_copy(update={"vocab_size": tokenizer.vocab_size})
    fields = {"logprobs": 0, "max_tokens": 2, "seed": 0, "temperature": 99, "n": 32}
    with serving(LoadedModel("toy", make_engine(config, tokenizer=tokenizer))) as served:
        prompts = ["", "the  cat   sat"]
        answers = [complete(served, prompts, echo=echo, **fields) for echo in (False, True)]
    for choice in (choice for answer in answers for choice in answer.choices):
        for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
            if token.strip().isalpha():
                spellings = (token,) if offset else (token, token.removeprefix(" "))
                assert choice.text.startswith(spellings, offset)


def test_the_tokens_of_a_stop_string_are_at_the_end_of_the_text(served):
    text = complete(served, "a", seed=0, max_tokens=30).choices[0].text
    [choice] = complete(served, "a", seed=0, logprobs=0, stop=text[2:6]).choices
    assert choice.text == text[:2] and choice.logprobs.text_offset[-2:] == [2, 2]


def test_an_end_token_has_its_entry_and_no_text(served):
    answer = complete(served, "z", n=16, seed=0, max_tokens=40, temperature=99, logprobs=1)
    choice = next(choice for choice in answer.choices if choice.finish_reason == "stop")
    assert choice.logprobs.tokens[-1] == "<|endoftext|>" and "endoftext" not in choice.text


def test_a_chat_goes_through_the_template(served, model):
    expected = model.generate("s:Be;u:Hi;a:", seed=2, max_tokens=9)
    answer = chat(served, seed=2, max_completion_tokens=9, logprobs=True, top_logprobs=2)
    [choice] = answer.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected)
    assert (answer.model, answer.object, answer.usage.prompt_tokens) == (
        "toy",
        "chat.completion",
        12,
    )
    drawn = [token for each in choice.logprobs.content for token in each.bytes]
    rows = true_logprobs([*b"s:Be;u:Hi;a:", *drawn])[11:-1]
    for each, row in zip(choice.logprobs.content, rows, strict=True):
        assert each.logprob == pytest.approx(row[each.bytes[0]], abs=1e-4)
        assert [top.bytes[0] for top in each.top_logprobs] == np.argsort(-row)[:2].tolist()

    in_parts = [MESSAGES[0], {"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    deltas = [c.choices[0].delta for c in chat(served, in_parts, seed=2, max_tokens=9, stream=True)]
    assert deltas[0].role == "assistant" and "".join(d.content for d in deltas) == expected
    assert chat(served, [*MESSAGES, choice.message, MESSAGES[1]], max_tokens=1).choices


def test_no_turn_is_dropped_behind_a_clients_back(served):
    turns = [{"role": role, "content": "x" * 20} for role in ("user", "assistant")] * 3
    answer = chat(served, turns[:5], temperature=0)
    assert answer.usage.prompt_tokens == 5 * 23 + 2 and answer.usage.total_tokens <= 129
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(served, [*turns, turns[0]])
    assert refusal.value.code == "context_length_exceeded"


def test_a_schema_is_enforced_as_in_sampling(served, model):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA, "strict": True}}
    answer = chat(served, n=6, seed=0, temperature=9, response_format=form)
    texts = [choice.message.content for choice in answer.choices]
    for choice in answer.choices:
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
        assert choice.finish_reason == "stop"
    samples = model.sample(MESSAGES, num_samples=6, seed=0, temperature=9, json_schema=SCHEMA)
    assert texts == [sample.text for sample in samples] and len(set(texts)) > 2
    [cut] = chat(served, max_tokens=1, response_format={"type": "json_object"}).choices
    assert (cut.message.content, cut.finish_reason) == ("{", "length")


def test_the_model_and_its_tokenizer_are_described(served):
    [listed] = served.client.models.list()
    assert listed == served.client.models.retrieve("toy")
    assert (listed.id, listed.max_model_len, listed.modes) == ("toy", 128, ["chat", "continue"])
    end = served.send("/tokenizer_info")[1]["eos_token"]
    tokens = served.send("/tokenize", {"prompt": f"é{end}"})[1]["tokens"]
    assert tokens == [0xC3, 0xA9, 256]
    assert served.send("/detokenize", {"tokens": tokens}) == (200, {"prompt": f"é{end}"})


def test_a_tuned_run_answers_through_its_template(loaded):
    plain = random_model(chat_template=None)
    with serving(plain) as served, pytest.raises(openai.BadRequestError, match="/v1/completions"):
        chat(served)

    tuned = LoadedModel("toy", plain.engine, Template(prompt="Q: {q}\nA:", answer=" {a}"))
    fields = {"seed": 0, "max_tokens": 8}
    expected = lm.Model(loaded).generate("Q: why\nA:", **fields).lstrip(" ")
    with serving(tuned) as served:
        asked = {"role": "user", "content": "why"}
        assert chat(served, [asked], **fields).choices[0].message.content == expected
        assert complete(served, "why", **fields).choices[0].text == expected
        assert complete(served, "why", echo=True, **fields).choices[0].text.startswith("Q: why\nA:")
        raw = complete(served, "why", extra_body={"raw": True}, **fields)
        assert raw.choices[0].text == lm.Model(loaded).generate("why", **fields)
        with pytest.raises(openai.BadRequestError, match="one text at a time"):
            chat(served, [asked, asked])


def test_a_translator_translates(translator):
    model = lm.load(translator)
    with serving(LoadedModel("toy", engine_of(model), model._loaded.template)) as served:
        texts = [choice.text for choice in complete(served, ["un chat", "été dort un"]).choices]
        assert texts == ["CAT A", "A NAPS SUN"]
        [choice] = chat(served, [{"role": "user", "content": "un chat"}]).choices
        assert (choice.message.content, choice.finish_reason) == ("CAT A", "stop")
        assert served.client.models.list().data[0].modes == ["answer"]
        for fields in ({"prompt": "un", "echo": True}, {"prompt": "un " * 99}, {"prompt": ""}):
            assert served.send("/v1/completions", fields)[0] == 400


@pytest.mark.slow
def test_a_model_in_bfloat16_scores_in_float32_and_one_in_int8_does_not_score(trained_run):
    exact = lm.load(trained_run)
    [score] = exact.score([("t", "he cat sat on a mat")])
    rough = lm.load(trained_run, precision="bfloat16")._loaded
    rough.name, rough.scores_in_float32 = "toy", True  # as `auto` has it on a GPU
    fields = {"prompt": "the cat sat on a mat", "echo": True, "logprobs": 0, "max_tokens": 0}
    with serving(rough) as served:
        found = complete(served, **fields).choices[0].logprobs.token_logprobs
    assert sum(found[1:]) == pytest.approx(score.logprob, abs=1e-4)
    with serving(lm.load(trained_run, precision="int8")._loaded) as served:
        status, answer = served.send("/v1/completions", fields)
        assert status == 400 and "int8" in answer["error"]["message"]
        assert served.send("/v1/completions", {"prompt": "the", "max_tokens": 2})[0] == 200
