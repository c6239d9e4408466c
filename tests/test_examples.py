from itertools import pairwise

import numpy as np
import pytest

from examples.three_objectives import masks
from examples.translation_from_text import documents


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_every_share_of_pairs_has_the_same_sentences(share):
    pairs = [(f"fr{n}", f"en{n}") for n in range(100)]
    texts = [text.split(" = ") for text in documents(pairs, share)]
    assert sorted(part for text in texts for part in text) == sorted(np.ravel(pairs))
    assert sum(tuple(text) in pairs for text in texts) == 100 * share
    lone = [text[0][2:] for text in texts if len(text) == 1]
    assert sum(a == b for a, b in pairwise(lone)) < 5  # The others' halves lie apart.


def test_the_drawn_masks_keep_each_target_from_its_own_prediction():
    rows, columns, sees = masks()["permutation"]
    seen = {row: " ".join(np.array(columns)[each]) for row, each in zip(rows, sees, strict=True)}
    assert seen["blank for “a”"] == "the sat on mat"
    assert seen["blank for “cat”"] == seen["a"] == "the sat on a mat"
