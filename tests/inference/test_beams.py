"""Against trying every text. tests/parity compares the search with Transformers'."""

import itertools

import pytest

from lm.errors import UserError
from lm.inference.requests import GenerationRequest
from lm.tokenizer.bpe import character_tokenizer
from tests import reference
from tests.helpers import MODERN, as_model, in_order, make_engine, random_parameters

TOKENIZER, END = character_tokenizer(["abc"]), 3
CONFIG = MODERN.model_copy(update={"vocab_size": 4, "context": 8})
PROMPTS = [(0,), (1, 2), (1, 2, 0, 0), (2, 2, 1)]


def engine():
    return make_engine(CONFIG, tokenizer=TOKENIZER)


@pytest.mark.parametrize("length_penalty", [0, 1, 3])
def test_enough_beams_find_the_best_of_all_texts(length_penalty):
    texts = [(*t, END) for n in range(3) for t in itertools.product(range(3), repeat=n)]
    texts += itertools.product(range(3), repeat=3)
    requests = [GenerationRequest(p, 3, beams=40, length_penalty=length_penalty) for p in PROMPTS]
    for prompt, answer in zip(PROMPTS, in_order(engine().generate(requests, 128)), strict=True):
        logprobs = {
            text: reference.logprobs(CONFIG, random_parameters(CONFIG), prompt + text)[-len(text) :]
            for text in texts
        }
        best = max(texts, key=lambda text: logprobs[text].sum() / len(text) ** length_penalty)
        assert answer.tokens == [token for token in best if token != END]
        assert answer.logprob == pytest.approx(logprobs[best].sum(), abs=1e-4)
        assert answer.finish_reason == ("end_of_text" if END in best else "length")


def test_a_search_is_the_same_in_any_batch_and_ends_with_the_context():
    requests = [GenerationRequest(p, 50, beams=3, length_penalty=5) for p in PROMPTS]
    together, alone = (in_order(engine().generate(requests, size)) for size in (16, 1))
    assert [answer.tokens for answer in together] == [answer.tokens for answer in alone]
    assert max(len(p) + len(a.logprobs) for p, a in zip(PROMPTS, alone, strict=True)) <= 9
    assert any(answer.finish_reason == "length" for answer in alone)


def test_the_api_searches_and_stops():
    model, options = as_model("m", engine()), {"beams": 3, "max_tokens": 6, "length_penalty": 5}
    text = model.generate("bc", **options)
    assert text == "".join(model.stream("bc", **options)) != ""
    assert text[0] not in model.generate("bc", stop=text[0], **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beams": 0}, "from 1 to 128"),
        ({"beams": 10**9}, "from 1 to 128"),
        ({"beams": 2, "temperature": 0.7}, "--temperature"),
        ({"beams": 2, "top_k": 5}, "--top-k"),
        ({"beams": 2, "num_samples": 2}, "one answer"),
        ({"beams": 2, "length_penalty": float("nan")}, "from -10 to 10"),
        ({"length_penalty": 2}, "needs --beams"),
    ],
)
def test_options_that_do_not_suit_a_search(options, message):
    with pytest.raises(UserError, match=message):
        as_model("m", engine()).sample("a", **options)
