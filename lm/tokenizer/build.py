"""Where vocabularies come from: a name, a model's files, or a BPE trained on a corpus."""

import re
from collections.abc import Iterable
from pathlib import Path

from lm.errors import UserError
from lm.files import checkpoint_parts
from lm.network import hub
from lm.network.bucket_copies import copy_of_files
from lm.network.buckets import Bucket, is_bucket
from lm.tokenizer.base import FILE_NAME, Tokenizer
from lm.tokenizer.bpe import byte_tokenizer, with_end_of_text
from lm.tokenizer.bytelevel import GPT2_PATTERN, unspell
from lm.tokenizer.huggingface import (
    SENTENCEPIECE_FILES,
    read_gpt2_tokenizer,
    read_huggingface_tokenizer,
)
from lm.tokenizer.metadata import SIDE_FILES
from lm.tokenizer.stored import load_tokenizer

SMALLEST_BPE = 257
LARGEST_BPE = 1_000_000
GPT2_VOCAB_SIZE = 50_257
_GPT2_HELLO = 15_496
_TOKENIZER_FILES = (".json", ".txt", ".jinja", ".model", ".spm")
GPT2_FAMILY = {*hub.MODEL_ALIASES, *hub.MODEL_ALIASES.values()}


def named_tokenizer(name: str) -> Tokenizer:
    """`bytes`, or the tokenizer of a run, a store, a Hugging Face folder or a hub model."""
    if name == "bytes":
        return byte_tokenizer()
    folder = _folder_of(name)
    run, _ = checkpoint_parts(folder) or (folder, None)
    for holder in (folder, run):
        if (holder / FILE_NAME).exists():
            return load_tokenizer(holder)
    if any((folder / file).exists() for file in ("tokenizer.json", "vocab.json", "config.json")):
        return read_huggingface_tokenizer(folder)
    try:
        name = hub.model_name(name)
    except UserError:
        raise UserError(
            f"There is no tokenizer {name}. Choose gpt2, bytes, char, bpe:SIZE, or a model."
        ) from None
    return hub_tokenizer(name)


def names_a_run(name: str) -> bool:
    """Or one of its checkpoints."""
    folder = _folder_of(name)
    run, _ = checkpoint_parts(folder) or (folder, None)
    return (run / FILE_NAME).exists() and (run / "checkpoints").is_dir()


def _folder_of(name: str) -> Path:
    """Of a model or a store in a bucket, only the files that may be its tokenizer's are copied."""
    if not is_bucket(name):
        return Path(name).expanduser()
    bucket = Bucket.at(re.sub(r"/checkpoints/\d+/?$", "", name))
    listed = bucket.listing()
    small = {n: file for n, file in listed.items() if "/" not in n and n.endswith(_TOKENIZER_FILES)}
    if not small:
        raise UserError(f"{bucket} holds no tokenizer.")
    folder = copy_of_files(bucket, small)
    if any(each.startswith("checkpoints/") for each in listed):
        (folder / "checkpoints").mkdir(exist_ok=True)
    return folder


def names_gpt2(name: str) -> bool:
    return name in GPT2_FAMILY and not Path(name).exists()


def is_gpt2(tokenizer: Tokenizer) -> bool:
    """A BPE of that size that was trained on other text would number its tokens otherwise."""
    return tokenizer.vocab_size == GPT2_VOCAB_SIZE and tokenizer.piece(_GPT2_HELLO) == b"Hello"


def hub_tokenizer(name: str) -> Tokenizer:
    if hub.repository(name) in GPT2_FAMILY:  # Their files are known, so no more are fetched.
        folder = hub.model_files(name, ["merges.txt"], ["vocab.json"])
        return read_gpt2_tokenizer(folder)
    vocabularies = ["tokenizer.json", "merges.txt", "vocab.txt", *SENTENCEPIECE_FILES]
    others = ["vocab.json", *SIDE_FILES]
    return read_huggingface_tokenizer(hub.model_files(name, vocabularies, others))


def train_bpe(texts: Iterable[str], size: int) -> Tokenizer:
    """A byte-level BPE of `size` ids, end-of-text included; fewer if the text runs out of pairs."""
    import tokenizers
    from tokenizers.pre_tokenizers import ByteLevel

    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    bpe.pre_tokenizer = ByteLevel(add_prefix_space=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size - 1,
        min_frequency=2,
        max_token_length=64,
        initial_alphabet=ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator(texts, trainer)
    vocabulary = bpe.get_vocab()
    spellings = sorted(vocabulary, key=vocabulary.__getitem__)
    return with_end_of_text("bpe", GPT2_PATTERN, [unspell(spelling) for spelling in spellings])
