from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm.errors import UserError
from lm.tokenizer import base
from lm.tokenizer.base import chunks
from lm.tokenizer.bpe import byte_tokenizer, character_tokenizer
from lm.tokenizer.build import named_tokenizer, train_bpe
from lm.tokenizer.stored import load_tokenizer
from tests.helpers import prose

CORPUS = [prose(2000), "café 日本語 🙂 it's   12 345\n\n\n  x" * 20]
BPE = train_bpe(CORPUS, 330)
spaced_text = st.text(st.sampled_from([*"ab c\n\t'st1.é🙂\u00a0\x1c", " "]), max_size=200)


@given(st.text())
def test_any_text_round_trips(text):
    for tokenizer in (BPE, byte_tokenizer(), character_tokenizer([text, "a"])):
        ids = tokenizer.encode(text)
        assert tokenizer.decode(ids) == text
        assert tokenizer.end_of_text not in ids


def test_bytes_are_their_own_ids():
    tokenizer = byte_tokenizer()
    assert tokenizer.encode("é\n" * 40) == list(("é\n" * 40).encode())
    assert (tokenizer.vocab_size, tokenizer.end_of_text) == (257, 256)


def test_a_trained_bpe_merges_words_within_its_size():
    assert 300 < BPE.vocab_size <= 330
    assert len(BPE.encode(" the cat sat")) == 3


@given(text=spaced_text, cuts=st.lists(st.integers(0, 200)))
def test_pieces_give_the_ids_of_the_whole(text, cuts):
    text = " w ".join(text[n : n + 8] for n in range(0, len(text), 8))  # a word end in each chunk
    whole = BPE.encode(text)
    pieces = [text[a:b] for a, b in pairwise([0, *sorted(cuts), len(text) + 200])]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(base, "LONGEST_CHUNK", 16)
        assert list(chunks(pieces)) == list(chunks([text]))
        assert [i for chunk in chunks(pieces) for i in BPE.encode_chunk(chunk)] == whole


def test_a_million_spaces_and_a_letter():
    text = " " * 1_000_000 + "a"
    assert BPE.decode(BPE.encode(text)) == text
    plain = train_bpe(["a a a"], 300)  # Like GPT-2's, it does not merge spaces.
    assert plain.encode(text) == plain.encode(" ") * 999_999 + plain.encode(" a")


def test_unknown_characters_are_named():
    with pytest.raises(UserError, match=r"'\?', 'é'"):
        character_tokenizer(["abc"]).encode("a?é")


@pytest.mark.parametrize("tokenizer", [BPE, byte_tokenizer(), character_tokenizer(CORPUS)])
def test_a_saved_tokenizer_is_the_same(tokenizer, tmp_path):
    tokenizer.save(tmp_path)
    assert load_tokenizer(tmp_path) == named_tokenizer(str(tmp_path)) == tokenizer


def test_an_unknown_name_lists_the_choices():
    with pytest.raises(UserError, match="bpe:SIZE"):
        named_tokenizer("words")
