"""A tokenizer that tiktoken does not run, through the engine and the attention maps."""

import numpy as np

import lm
from lm.tokenizer.base import Tokenizer
from tests import reference
from tests.helpers import MODERN, as_model, make_engine, random_parameters


class Numbers(Tokenizer):
    """Each number from 0 to 255 is a word, and its own id."""

    kind, end_of_text, prefix, fingerprint = "numbers", 256, (), "numbers"
    byte_lengths = np.array([*(len(f" {n}") for n in range(256)), 1], np.uint32)

    def encode_chunk(self, chunk):
        return np.array(chunk.split(), np.uint32)

    def piece(self, token):
        return f" {token}".encode()

    def save(self, folder):
        raise AssertionError("Nothing here is stored.")


def test_it_generates_scores_and_labels():
    model, parameters = as_model("m", make_engine(tokenizer=Numbers())), random_parameters(MODERN)
    expected = reference.greedy(MODERN, parameters, [7, 200], 3)
    assert model.generate("7 200", max_tokens=3, temperature=0).split() == list(map(str, expected))
    [score] = model.score([("7", " 200")])
    assert np.isclose(score.logprob, reference.logprobs(MODERN, parameters, [7, 200])[0], atol=1e-4)
    assert lm.attention(model, "7 200").tokens == ["␣7", "␣200"]
