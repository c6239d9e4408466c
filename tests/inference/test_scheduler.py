import json
from collections import defaultdict
from dataclasses import replace

import jsonschema
import numpy as np
import pytest

from lm.errors import UserError
from lm.inference.json_schemas import SchemaCompiler
from lm.inference.requests import GenerationRequest, Sampling
from lm.inference.schema_checks import schema_text
from lm.tokenizer.bpe import byte_tokenizer, character_tokenizer
from tests import reference
from tests.helpers import LAYOUTS, MODERN, in_order, make_engine, random_parameters
from tests.inference.test_engine import ids
from tests.tokenizer.test_tokenizers import BPE

PERSON = {
    "type": "object",
    "properties": {
        "the cat": {"type": "string", "maxLength": 4},
        "age": {"type": "integer", "minimum": -3, "maximum": 120},
        "tags": {
            "type": "array",
            "items": {"enum": ["e\u0301猫", "<|endoftext|>", None]},
            "maxItems": 2,
        },
    },
    "required": ["the cat", "age"],
    "additionalProperties": False,
}


def finish(scheduler, found):
    while scheduler.has_work:
        take_step(scheduler, found)


def take_step(scheduler, found):
    for job, progress in scheduler.step().items():
        found[job].append(progress)


@pytest.mark.parametrize("config", LAYOUTS.values(), ids=LAYOUTS)
def test_requests_that_come_and_go_get_what_the_formulas_give(config):
    config, random = config.model_copy(update={"context": 200}), np.random.default_rng(0)
    engine, parameters = make_engine(config), random_parameters(config)
    scheduler, found = engine.open_scheduler(rows=4, slots=512), defaultdict(list)
    requests = [GenerationRequest(ids(length), 9) for length in (1, 30, 125, 5, 197, 64, 33, 2)]
    jobs = [engine.job(request) for request in requests]
    for job in jobs:
        scheduler.submit(job)
        scheduler.submit(leaver := engine.job(GenerationRequest(ids(40), 99, Sampling(1.0))))
        for _ in range(random.integers(4)):
            take_step(scheduler, found)
        scheduler.cancel(leaver)
    finish(scheduler, found)
    for job, request in zip(jobs, requests, strict=True):
        *earlier, last = found[job]
        assert last.answer.tokens == reference.greedy(config, parameters, request.prompt, 9)
        assert "".join(progress.text for progress in found[job]) == last.answer.text
        assert not any(progress.is_last for progress in earlier)
    assert not scheduler._pool._users.any()


def test_a_request_that_joins_a_greedy_batch_keeps_its_own_rules():
    engine, found = make_engine(), defaultdict(list)
    scheduler = engine.open_scheduler(rows=4)
    greedy = GenerationRequest(ids(5), 12)
    requests = [
        greedy,
        replace(greedy, sampling=Sampling(5.0), seed=(3,)),
        replace(greedy, sampling=Sampling(repetition_penalty=9)),
        replace(greedy, json_schema=schema_text(PERSON)),
    ]
    jobs = [engine.job(request) for request in requests]
    for job in jobs:
        scheduler.submit(job)
        take_step(scheduler, found)
    finish(scheduler, found)
    together = [found[job][-1].answer.tokens for job in jobs]
    assert together == [in_order(engine.generate([request]))[0].tokens for request in requests]
    assert len(set(map(tuple, together))) == 4


@pytest.mark.parametrize(
    "tokenizer",
    [byte_tokenizer(), BPE, replace(BPE, normalizer="NFC", added=frozenset([BPE.end_of_text]))],
    ids=["bytes", "bpe", "imported"],
)
@pytest.mark.parametrize("schema", [PERSON, {"type": "integer", "minimum": 5, "maximum": 500}])
def test_any_walk_through_the_allowed_tokens_is_valid(tokenizer, schema):
    compiler, texts = SchemaCompiler(tokenizer, tokenizer.vocab_size), set()
    for seed in range(40):
        matcher, random, tokens = (
            compiler.matcher(schema_text(schema)),
            np.random.default_rng(seed),
            [],
        )
        while True:
            tokens.append(int(random.choice(np.flatnonzero(matcher.allowed))))
            if matcher.advance(tokens[-1]):
                break
        text = tokenizer.decode(token for token in tokens if token != tokenizer.end_of_text)
        jsonschema.validate(json.loads(text), schema)
        texts.add(text)
    assert len(texts) > 20


def test_a_value_that_ends_at_the_last_token_is_whole():
    request = GenerationRequest(ids(5), 4, json_schema=schema_text({"const": "ab"}))
    whole, cut = in_order(make_engine().generate([request, replace(request, max_tokens=3)]))
    assert (whole.text, whole.finish_reason) == ('"ab"', "stop")
    assert (cut.text, cut.finish_reason) == ('"ab', "length")


def test_a_schema_that_the_vocabulary_cannot_spell_fails_its_request_alone():
    tokenizer = character_tokenizer(['ab"'])
    engine = make_engine(MODERN.model_copy(update={"vocab_size": 4}), tokenizer=tokenizer)
    scheduler, found = engine.open_scheduler(rows=2), defaultdict(list)
    requests = [GenerationRequest((1,), 9, json_schema=f'{{"const": "{s}"}}') for s in ("az", "ab")]
    for job in (jobs := list(map(engine.job, requests))):
        scheduler.submit(job)
    finish(scheduler, found)
    assert "no token" in str(found[jobs[0]][-1].error) and found[jobs[1]][-1].answer.text == '"ab"'
    with pytest.raises(UserError, match="no token"):
        list(engine.generate(requests))


def chained(count, around):
    """Each definition refers to the next."""
    definitions = {f"{n}": around({"$ref": f"#/$defs/{n + 1}"}) for n in range(count)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {f"{count}": {"type": "object"}}}


def nested(schema, depth):
    return {"items": nested(schema, depth - 1)} if depth else schema


def allows(schema, text):
    matcher = SchemaCompiler(byte_tokenizer(), 257).matcher(schema_text(schema))
    for byte in text.encode():
        if not matcher.allowed[byte]:
            return False
        matcher.advance(byte)
    return True


def test_a_property_cannot_come_again_under_another_spelling():
    schema = {"properties": {"a": {"type": "integer"}}, "required": ["a"]}
    assert allows(schema, r'{"a": 1, "b": "é\n"}')
    assert not allows(schema, r'{"a": 1, "\u0061": "x"}')


def test_the_deepest_schema_and_one_that_refers_to_itself_are_taken():
    assert allows(chained(15, lambda ref: nested(ref, 65)), "[[[]]]")
    tree = {"type": "array", "items": {"anyOf": [{"$ref": "#"}, {"$ref": "#/$defs/a~1b%20c"}]}}
    tree["$defs"] = {"a/b c": {"const": 1}}
    assert allows(tree, "[[1], 1]") and not allows(tree, "[[2]]")


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"name": "Ann"}, "would allow any answer"),
        ({"name": "x", "schema": {"type": "integer"}}, "would allow any answer"),
        ([], "must be an object"),
        ({"const": {1}}, "only what JSON can"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "string", "minLength": 3, "maxLength": 2}, "Unsatisfiable"),
        ({"$ref": "other.json"}, "not a path inside it"),
        ({"$ref": "#/$defs/missing"}, "not a path inside it"),
        ({"enum": [1, 2**53 + 1]}, "would be rounded"),
        ({"type": "object", "minProperties": 2}, "could be repeated"),
        (chained(45, lambda ref: nested(ref, 65)), "2,973 objects, and the limit is 1,000"),
        (chained(24, lambda ref: {"anyOf": [ref | {"type": "object"}] * 2}), "is written out"),
    ],
)
def test_a_schema_that_would_not_be_enforced_is_refused(schema, message):
    with pytest.raises(UserError, match=message):
        SchemaCompiler(byte_tokenizer(), 257).matcher(schema_text(schema))
