"""Imported and exported tokenizers, against the tokenizers library."""

import json
import tempfile
from functools import cache
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import normalizers, pre_tokenizers, processors

from lm.config.model import ModelConfig
from lm.errors import UserError
from lm.tokenizer import base
from lm.tokenizer.bpe import byte_tokenizer, character_tokenizer
from lm.tokenizer.export import write_huggingface_tokenizer
from lm.tokenizer.huggingface import (
    LLAMA_PATTERN,
    QWEN_PATTERN,
    read_huggingface_tokenizer,
)
from lm.tokenizer.stored import load_tokenizer
from tests.helpers import prepare, prose, write
from tests.tokenizer.test_tokenizers import BPE

PARTS = [*"ab c\n\t'sT1.é🙂\u00a0\x04", " ", "e\u0301", "<tag>", "123", " the"]
CORPUS = [prose(300), "café it'S   12 345.\n\n\n  x...\n" * 20]
texts = st.lists(st.sampled_from(PARTS), max_size=60).map("".join)


@cache
def family(name):
    """One like a public model's, and ours as imported from it."""
    theirs = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=name == "llama"))
    pattern = {"qwen": QWEN_PATTERN, "llama": LLAMA_PATTERN}.get(name)
    steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern)]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if pattern:
        steps.insert(0, pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated"))
    if name == "smollm":
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
        alphabet.remove("Ą")  # the byte 4
    if name == "qwen":
        theirs.normalizer = normalizers.NFC()
    if name == "llama":
        theirs.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    theirs.pre_tokenizer = pre_tokenizers.Sequence(steps)
    special = ["<s>", "</s>"] if name == "llama" else ["<|endoftext|>"]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=330, initial_alphabet=alphabet, special_tokens=special
    )
    theirs.train_from_iterator(CORPUS, trainer)
    theirs.add_tokens([] if name == "gpt2" else ["<tag>"])
    with tempfile.TemporaryDirectory() as folder:
        theirs.save(f"{folder}/tokenizer.json")
        write(f"{folder}/tokenizer_config.json", json.dumps({"eos_token": special[-1]}))
        return theirs, read_huggingface_tokenizer(Path(folder))


FAMILIES = ["gpt2", "smollm", "qwen", "llama"]


@pytest.mark.parametrize("name", FAMILIES)
@given(text=texts)
def test_an_import_gives_the_same_ids_whole_or_in_chunks(name, text):
    (theirs, ours), text = family(name), f"x{text}"
    assert list(ours.encode_prompt(text)) == theirs.encode(text).ids
    text = " w ".join(text[n : n + 8] for n in range(0, len(text), 8))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(base, "LONGEST_CHUNK", 16)
        assert list(ours.encode_prompt(text)) == theirs.encode(text).ids


@pytest.mark.parametrize("name", [*FAMILIES, "bpe", "bytes", "char"])
def test_an_export_gives_the_same_ids_and_reads_back_the_same(name, tmp_path):
    text = "".join(CORPUS + PARTS)
    own = {"bpe": BPE, "bytes": byte_tokenizer(), "char": character_tokenizer([text])}
    ours = own.get(name) or family(name)[1]
    write_huggingface_tokenizer(ours, tmp_path, ModelConfig(context=64))
    ours.save(tmp_path)
    assert read_huggingface_tokenizer(tmp_path) == load_tokenizer(tmp_path) == ours
    theirs = tokenizers.Tokenizer.from_file("tokenizer.json")
    assert theirs.encode(text).ids == list(ours.encode_prompt(text))


def test_two_files_with_added_tokens_or_merges_that_tiktoken_would_misread():
    vocabulary = {s: n for n, s in enumerate(["a", "b", "c", "ab", "bc", "abc", "<|endoftext|>"])}
    write("vocab.json", json.dumps(vocabulary))
    write("added_tokens.json", '{"<sep>": 7}')
    write("merges.txt", "a b\nb c\nab c\n")
    assert read_huggingface_tokenizer(Path()).encode("abc<sep>") == [5, 7]
    write("merges.txt", "a b\nb c\na bc\n")
    with pytest.raises(UserError, match="never give 'abc'"):
        read_huggingface_tokenizer(Path())
    write("tokenizer_config.json", '{"add_prefix_space": true}')
    with pytest.raises(UserError, match="add_prefix_space"):
        read_huggingface_tokenizer(Path())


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


def test_a_start_token_goes_before_each_document_in_a_store(tmp_path):
    (ours := family("llama")[1]).save(Path("model"))
    store = prepare(write("a.txt", "the cat " * 9), tokenizer="model")
    assert store.train.read(0, 3).tolist() == [1, 0, ours.encode("the")[0]]


@pytest.mark.parametrize(
    ("changes", "model_changes", "message"),
    [
        ({"normalizer": {"type": "Lowercase"}}, {}, "normalizer.*Lowercase"),
        ({"pre_tokenizer": {"type": "Whitespace"}}, {}, "pre_tokenizer.*Whitespace"),
        ({"post_processor": {"type": "RobertaProcessing"}}, {}, "RobertaProcessing"),
        ({"added_tokens": [{"content": "<m>", "id": 330, "lstrip": True}]}, {}, "<m>.*lstrip"),
        ({}, {"type": "WordPiece"}, "WordPiece"),
        ({}, {"type": "Unigram"}, "Unigram"),
        ({}, {"byte_fallback": True}, "SentencePiece"),
        ({}, {"merges": [["no", "such"]]}, "damaged"),
    ],
)
def test_other_kinds_are_refused_by_name(changes, model_changes, message, tmp_path):
    record = json.loads(family("gpt2")[0].to_str()) | changes
    write("tokenizer.json", json.dumps(record | {"model": record["model"] | model_changes}))
    with pytest.raises(UserError, match=message):
        read_huggingface_tokenizer(tmp_path)
