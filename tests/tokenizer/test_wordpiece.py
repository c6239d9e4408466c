import json
from pathlib import Path

import pytest

import lm
from lm import UserError
from lm.tokenizer.bpe import byte_tokenizer
from lm.tokenizer.export import write_huggingface_tokenizer
from lm.tokenizer.framing import frame_for, with_masks
from lm.tokenizer.huggingface import read_huggingface_tokenizer
from lm.tokenizer.stored import load_tokenizer
from tests.helpers import (
    BERT,
    GPT2,
    as_model,
    edit_json,
    make_engine,
    prepare,
    write,
    write_rows,
    write_wordpiece,
)


@pytest.fixture
def ours():
    return read_huggingface_tokenizer(write_wordpiece("bert"))


def spelled(tokenizer, ids):
    return " ".join(map(tokenizer.spelling, ids))


def test_words_fall_into_their_longest_pieces_and_markers_stay_text(ours):
    ids = ours.encode("The CATS, café.\ud800 [SEP]")
    assert spelled(ours, ids) == "the cat ##s [UNK] cafe . [ sep ]"
    assert ours.decode(ours.encode("the cats")) == " the cats"


def test_a_cased_one_and_a_file_from_windows(ours):
    write(
        "bert/vocab.txt",
        b"\xef\xbb\xbf" + Path("bert/vocab.txt").read_bytes().replace(b"\n", b"\r\n"),
    )
    assert read_huggingface_tokenizer(Path("bert")) == ours
    write("bert/tokenizer_config.json", '{"do_lower_case": false}')
    cased = read_huggingface_tokenizer(Path("bert"))
    assert spelled(cased, cased.encode("The cat")) == "[UNK] cat"
    assert cased.fingerprint != ours.fingerprint


def test_it_is_the_same_from_a_store_and_from_an_export(ours):
    store = prepare(write("a.txt", "the cat sat. " * 50), tokenizer="bert")
    assert load_tokenizer(store.folder) == ours
    assert spelled(ours, store.train.read(0, 3)) == "[SEP] the cat"
    write_huggingface_tokenizer(ours, Path("out"), BERT)
    assert read_huggingface_tokenizer(Path("out")).fingerprint == ours.fingerprint
    edit_json(store.folder / "lm-tokenizer.json", "named.mask_token", 99)
    with pytest.raises(UserError, match="the id 99"):
        load_tokenizer(store.folder)


def test_added_words_are_found_whole(ours):
    write("bert/added_tokens.json", json.dumps({"covid": ours.vocab_size}))
    assert read_huggingface_tokenizer(Path("bert")).encode("a COVID")[1:] == [ours.vocab_size]


def test_unknown_words_are_counted_and_many_stop_any_kind_of_corpus(ours):
    assert ours.lost_bytes("The  café\n🙂 cat\x04 dogs") == len("🙂\x04dogs".encode())
    few = prepare(write("a.txt", "the cat sat. " * 50 + "🙂"), tokenizer="bert").summary
    assert (few.lost_bytes, few.lost.places) == (4, ["a.txt"])
    table = write("a.csv", "text,mood\n" + "".join(f"🙂 {c},a\n😡 {c},b\n" for c in "abc"))
    for options in ({}, {"label": "mood"}, {"prompt": "{text} ", "answer": "{mood}"}):
        options |= {} if "prompt" in options else {"column": "text"}
        with pytest.raises(UserError, match=r"no token for 24 of .* over 10%.*\(6\): a\.csv"):
            prepare(table, tokenizer="bert", **options)


def test_a_zero_shot_task_is_not_run_if_over_a_tenth_of_its_text_is_unknown(ours, monkeypatch):
    monkeypatch.setattr("lm.api.evaluation.write_reports", lambda _: None)
    for name, dots in (("tenth", 36), ("more", 35)):  # beside the four bytes of an emoji
        write_rows(f"{name}.jsonl", [{"text": "." * dots + "🙂"}])
        write(f"{name}.toml", f'kind = "perplexity"\ndata = "{name}.jsonl"')
    config = GPT2.model_copy(update={"vocab_size": ours.vocab_size})
    model = as_model("m", make_engine(config, tokenizer=ours))
    tenth, more = lm.evaluate(model, ["tenth.toml", "more.toml"])
    assert "not_run" not in tenth and tenth["metrics"]["bits_per_byte"] > 0
    assert "no token for 4 of the text's 39 bytes" in more["not_run"] and not more["metrics"]


def test_frames_and_masks(ours):
    cat, the = ours.encode("cat " * 9), ours.encode("the the")
    framed = frame_for("masked", ours).around([cat, the], 8)
    assert spelled(ours, framed.ids) == "[CLS] cat cat cat [SEP] the the [SEP]"
    assert framed.token_types.tolist() == [0] * 5 + [1] * 3 and framed.is_cut
    assert [
        frame_for(f, ours).around([the], 8).read_at for f in ("causal", "masked", "permutation")
    ] == [1, 0, 2]
    ids, places = with_masks("the [MASK]s.", "masked", ours)
    assert (spelled(ours, ids), places) == ("[CLS] the [MASK] [UNK] . [SEP]", [2])
    assert with_masks("a [MASK]", "masked", byte_tokenizer()) == ([256, 97, 32, 257, 256], [3])
