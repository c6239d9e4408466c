from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from examples.story_chats import write_chats
from examples.three_objectives import masks
from examples.translation_from_text import documents
from tests.helpers import prepare, prose, read_rows, texts_of, write_rows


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


def test_story_chats_keep_the_split_of_the_stories():
    opening = "A girl named Lily saw the ball. She took the ball, and went to the park."
    stories = [{"text": f"{opening} {prose(100, seed=n).replace('the ', '')}"} for n in range(250)]
    store = prepare(write_rows("stories.jsonl", stories))
    write_chats(store.folder, Path("chats"))
    for split in ("train", "validation"):
        chats = [row["messages"] for row in read_rows(f"chats/{split}.jsonl")]
        expected = [text.strip() for text in texts_of(store, getattr(store, split))]
        assert [reply["content"] for _, reply in chats] == expected
        assert chats[0][0]["content"] == "Tell me a story about Lily, the ball and the park."
