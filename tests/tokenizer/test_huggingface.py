"""Imported and exported tokenizers, against the tokenizers library."""

import json
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from lm.config.model import ModelConfig
from lm.errors import UserError
from lm.inference.requests import GenerationRequest, score_request
from lm.inference.sequences import SequenceState
from lm.tokenizer import base
from lm.tokenizer.bpe import byte_tokenizer, character_tokenizer
from lm.tokenizer.bytelevel import LLAMA_PATTERN, QWEN_PATTERN
from lm.tokenizer.export import reads_back_as, write_huggingface_tokenizer
from lm.tokenizer.huggingface import read_huggingface_tokenizer
from lm.tokenizer.stored import load_tokenizer
from tests.helpers import prepare, prose, write
from tests.tokenizer.test_tokenizers import BPE

PARTS = [*"ab c\n\t'sT1.é🙂雨\u00a0\x04", " ", "e\u0301", "<tag>", "123", " the"]
CORPUS = [prose(300), "café it'S   12 345.\n\n\n  x...\n<>/" * 20]
CAUSAL = ModelConfig(context=64)
texts = st.lists(st.sampled_from(PARTS), max_size=60).map("".join)

FAMILIES = ["gpt2", "smollm", "qwen", "llama"]  # which tiktoken runs
OTHERS = ["added letter", "prefix space", "llama2", "normalized", "metaspace", "unigram"]


def byte_level(name):
    theirs = tokenizers.Tokenizer(models.BPE(ignore_merges=name == "llama"))
    pattern = {"qwen": QWEN_PATTERN, "llama": LLAMA_PATTERN}.get(name)
    steps = [pre_tokenizers.ByteLevel(name == "prefix space", use_regex=not pattern)]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if pattern:
        steps.insert(0, pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated"))
    if name == "smollm":
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
        alphabet.remove("Ą")  # the byte 4
    if name == "qwen":
        theirs.normalizer = normalizers.NFC()
    theirs.pre_tokenizer, theirs.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    special = ["<s>", "</s>"] if name == "llama" else ["<|endoftext|>"]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=330, initial_alphabet=alphabet, special_tokens=special
    )
    theirs.train_from_iterator(CORPUS, trainer)
    return theirs


def sentencepiece(name):
    """Llama 2's BPE, in its older and newer form, or a Unigram with the same pieces."""
    learner, special = tokenizers.Tokenizer(models.BPE()), ["<s>", "</s>", "<unk>"]
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    special_and_bytes = [*special, *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=340, special_tokens=special_and_bytes)
    learner.train_from_iterator(CORPUS, trainer)
    model = json.loads(learner.to_str())["model"]
    if name == "unigram":
        pieces = [(s, -1.0 - i / 99) for s, i in model["vocab"].items() if "0x" not in s]
        theirs = tokenizers.Tokenizer(models.Unigram(pieces, unk_id=2))
        theirs.normalizer, theirs.decoder = normalizers.NFKC(), decoders.Metaspace()
        split = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
        theirs.pre_tokenizer = pre_tokenizers.Sequence(split)
    else:
        merges = list(map(tuple, model["merges"]))
        bpe = models.BPE(model["vocab"], merges, unk_token="<unk>", byte_fallback=True)
        theirs = tokenizers.Tokenizer(bpe)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        theirs.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    if name in ("llama2", "normalized"):
        spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        theirs.normalizer = normalizers.Sequence(spaces)
    if name == "metaspace":
        theirs.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    theirs.add_special_tokens([AddedToken(s, normalized=name == "normalized") for s in special])
    return theirs


@cache
def family(name):
    """One like a public model's, and ours as imported from it."""
    theirs = sentencepiece(name) if name in OTHERS[2:] else byte_level(name)
    if name in ("llama", "llama2", "metaspace"):
        theirs.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    strips = name in ("prefix space", "unigram")
    tag = AddedToken("<tag>", lstrip=strips, rstrip=strips, normalized=name != "llama2")
    theirs.add_tokens([] if name == "gpt2" else [tag])
    theirs.add_tokens(["é"] if name == "added letter" else [])
    with tempfile.TemporaryDirectory() as folder:
        theirs.save(f"{folder}/tokenizer.json")
        end = "</s>" if theirs.token_to_id("</s>") else "<|endoftext|>"
        write(f"{folder}/tokenizer_config.json", json.dumps({"eos_token": end}))
        return theirs, read_huggingface_tokenizer(Path(folder))


@settings(max_examples=40)
@given(text=texts)
def test_an_import_gives_the_same_ids_whole_or_in_chunks(text):
    spaced = "x" + " w ".join(text[n : n + 8] for n in range(0, len(text), 8))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(base, "LONGEST_CHUNK", 16)
        cuts = list(base.chunks_in_context([spaced]))
    for theirs, ours in map(family, FAMILIES + OTHERS):
        assert [*ours.prefix, *ours.encode(text)] == theirs.encode(text).ids
        chunks = ours.encode_chunks([chunk for _, chunk in cuts], [before for before, _ in cuts])
        assert [*ours.prefix, *(i for ids in chunks for i in ids)] == theirs.encode(spaced).ids


def test_tiktoken_runs_only_those_that_it_runs_alike():
    assert [name for name in FAMILIES + OTHERS if family(name)[1]._tiktoken] == FAMILIES


@pytest.mark.parametrize("name", OTHERS[1:])
def test_a_continuation_gets_no_space_of_its_own(name):
    theirs, ours = family(name)
    for context, rest in [("the cat", " sat"), ("the cat ", "sat"), ("café\n", "12"), ("x", ".")]:
        assert list(score_request(ours, context, rest).tokens) == theirs.encode(context + rest).ids
    assert ours.decode(ours.encode_after("the c", "at sat")) == "at sat"  # inside a token


@pytest.mark.parametrize("name", ["prefix space", "llama2", "metaspace"])
def test_a_stream_has_the_spaces_and_characters_of_the_whole_text(name):
    theirs, ours = family(name)
    for prompt, rest in [("the", " cat  雨🙂\n sat"), ("", "the cat")]:
        ids = ours.encode_after(prompt, rest)
        state = SequenceState(GenerationRequest(ours.encode_prompt(prompt), len(ids)), ours, CAUSAL)
        for token in ids:
            state.accept(token, 0.0)
        assert state.result().text == rest and "\ufffd" not in "".join(state.pieces)
        assert [*state.request.prompt, *ids][-len(ids) :] == theirs.encode(prompt + rest).ids[
            -len(ids) :
        ]


@pytest.mark.parametrize("name", ["llama", *OTHERS[2:]])
def test_a_template_writes_special_tokens_and_a_text_cannot(name):
    theirs, ours = family(name)
    chat = "<s>the cat </s> a</s>\n<tag> b<s> c"
    assert ours.encode_marked(chat, "§") == theirs.encode(chat, add_special_tokens=False).ids
    assert ours.encode_marked("a §</s>b", "§") == ours.encode("a </s>b")
    assert ours.decode(ours.encode("a </s>a")).strip() == "a </s>a"
    assert ours.end_of_text not in ours.encode("a </s>b </s>")


@pytest.mark.parametrize("name", ["qwen", "llama2", "metaspace"])
@pytest.mark.parametrize("flag", ["single_word", "normalized"])
def test_added_tokens_side_by_side_are_found_and_decoded_by_their_flags(name, flag, tmp_path):
    theirs = tokenizers.Tokenizer.from_str(family(name)[0].to_str())
    flags = {"normalized": False} | {flag: True}
    theirs.add_special_tokens([AddedToken(s, special=True, **flags) for s in ("<a>", "<b>")])
    theirs.add_tokens([AddedToken("<é>", **flags)])
    theirs.save("tokenizer.json")
    write("tokenizer_config.json", '{"eos_token": "</s>"}')
    ours = read_huggingface_tokenizer(tmp_path)
    for text in ("<a><b> c<a>", "<é><a>", "the <e\u0301> <b>"):
        expected = theirs.encode(text, add_special_tokens=False).ids
        assert ours.encode(text) == ours.encode_marked(text, "§") == expected
    ids = theirs.encode("the <é> cat", add_special_tokens=False).ids
    if name != "qwen":  # whose decoder would read the added "é" as one byte
        assert ours.decode(ids) == " " + theirs.decode(ids)


@pytest.mark.parametrize("name", [*FAMILIES, *OTHERS, "bpe", "bytes", "char"])
def test_an_export_gives_the_same_ids_and_reads_back_the_same(name, tmp_path):
    text = "".join(CORPUS + PARTS)
    own = {"bpe": BPE, "bytes": byte_tokenizer(), "char": character_tokenizer([text])}
    ours = own.get(name) or family(name)[1]
    write_huggingface_tokenizer(ours, tmp_path, CAUSAL)
    ours.save(tmp_path)
    assert read_huggingface_tokenizer(tmp_path) == load_tokenizer(tmp_path) == ours
    theirs = tokenizers.Tokenizer.from_file("tokenizer.json")
    assert theirs.encode(text).ids == list(load_tokenizer(tmp_path).encode_prompt(text))
    assert name in own or Path("tokenizer.json").read_text() == family(name)[0].to_str(pretty=True)


def test_a_stored_one_whose_added_letter_hides_a_byte_is_exported_with_that_byte(tmp_path):
    tokens = tuple("é".encode() if token == b"\xe9" else token for token in BPE.tokens)
    letter = BPE.tokens.index(b"\xe9")
    stored = replace(BPE, tokens=tokens, special=BPE.special | {letter}, added=frozenset([letter]))
    stored = stored.with_metadata(not_special=stored.added)
    write_huggingface_tokenizer(stored, tmp_path, CAUSAL)
    copy = read_huggingface_tokenizer(tmp_path)
    assert reads_back_as(copy, stored) and not reads_back_as(family("gpt2")[1], stored)
    assert copy.encode("the café") == stored.encode("the café")
    assert (stored.lost_bytes("雨"), copy.decode(copy.encode("雨"))) == (1, "雨")


def test_two_files_with_added_tokens_or_merges_that_tiktoken_would_misread():
    vocabulary = {s: n for n, s in enumerate(["a", "b", "c", "ab", "bc", "abc", "<|endoftext|>"])}
    write("vocab.json", json.dumps(vocabulary))
    write("added_tokens.json", '{"<sep>": 7}')
    write("merges.txt", "a b\nb c\nab c\n")
    assert read_huggingface_tokenizer(Path()).encode("abc<sep>") == [5, 7]
    write("merges.txt", "a b\nb c\na bc\n")
    assert read_huggingface_tokenizer(Path()).encode("abc") == [3, 2]


def test_ids_with_gaps_and_an_end_token_that_only_the_config_names():
    write("vocab.json", '{"a": 0, "b": 1, "ab": 4}')
    write("merges.txt", "a b\n")
    write("added_tokens.json", '{"<end>": 6}')
    write("config.json", '{"eos_token_id": [1, 6, 99]}')
    ours = read_huggingface_tokenizer(Path())
    assert (ours.encode("aba"), ours.end_of_text, ours.end_ids) == ([4, 0], 6, {1, 6})
    write("config.json", '{"eos_token_id": "<end>"}')
    with pytest.raises(UserError, match=r"config\.json has eos_token_id"):
        read_huggingface_tokenizer(Path())


def test_a_store_has_the_start_token_and_then_the_ids_of_the_whole_document(monkeypatch):
    theirs, ours = family("llama2")
    ours.save(Path("model"))
    monkeypatch.setattr(base, "LONGEST_CHUNK", 16)
    store = prepare(write("a.txt", text := "the cat\nsat " * 9), tokenizer="model")
    assert store.train.read(0, 20).tolist() == [1, *theirs.encode(text).ids[:19]]


@pytest.mark.parametrize(
    ("changes", "model_changes", "message"),
    [
        ({"normalizer": {"type": "Unheard of"}}, {}, "damaged"),
        ({}, {"merges": [["no", "such"]]}, "damaged"),
        ({}, {"vocab": {"a": 0, "b": 0}, "merges": []}, "one id to two tokens"),
        ({"added_tokens": []}, {"vocab": {"a": 0}, "merges": []}, "no end-of-text"),
    ],
)
def test_a_bad_file_is_refused(changes, model_changes, message, tmp_path):
    record = json.loads(family("gpt2")[0].to_str()) | changes
    write("tokenizer.json", json.dumps(record | {"model": record["model"] | model_changes}))
    with pytest.raises(UserError, match=message):
        read_huggingface_tokenizer(tmp_path)
