"""Where vocabularies come from: bytes, a corpus's characters, a trained BPE, a model's files."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from lm import hub
from lm.errors import UserError
from lm.files import read_json
from lm.tokenizer.core import END_OF_TEXT, FILE_NAME, Tokenizer, with_end_of_text

# GPT-2's split into words: contractions, letters, digits, other marks, then white space.
GPT2_PATTERN = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"
SMALLEST_BPE = 257
LARGEST_BPE = 1_000_000
GPT2_VOCAB_SIZE = 50_257
GPT2_FAMILY = {*hub.MODEL_ALIASES, *hub.MODEL_ALIASES.values()}

# Vocabulary files spell each byte as a visible character: itself if it is one, else U+0100 and up.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
_BYTE_OF = {chr(b): b for b in _VISIBLE} | {chr(256 + n): b for n, b in enumerate(_HIDDEN)}


def named_tokenizer(name: str) -> Tokenizer:
    """`bytes`, or the tokenizer of a run, a store, a Hugging Face folder or a hub model."""
    if name == "bytes":
        return byte_tokenizer()
    folder = Path(name).expanduser()
    for holder in (
        folder,
        *([folder.parent.parent] if folder.parent.name == "checkpoints" else []),
    ):
        if (holder / FILE_NAME).exists():
            return Tokenizer.load(holder)
    if (folder / "tokenizer.json").exists() or (folder / "vocab.json").exists():
        return read_huggingface_tokenizer(folder)
    try:
        name = hub.model_name(name)
    except UserError:
        raise UserError(
            f"There is no tokenizer {name}. Choose gpt2, bytes, char, bpe:SIZE, or a model."
        ) from None
    return hub_tokenizer(name)


def hub_tokenizer(name: str) -> Tokenizer:
    # The small vocabulary files of the GPT-2 family; other models all have a tokenizer.json.
    files = ["vocab.json", "merges.txt"] if name in GPT2_FAMILY else ["tokenizer.json"]
    return read_huggingface_tokenizer(hub.model_files(name, files))


def byte_tokenizer() -> Tokenizer:
    return with_end_of_text("bytes", r"(?s).{1,16}", [bytes([byte]) for byte in range(256)])


def character_tokenizer(texts: Iterable[str]) -> Tokenizer:
    seen: set[str] = set()
    for text in texts:
        seen.update(text)
    return with_end_of_text("char", r"(?s).", [character.encode() for character in sorted(seen)])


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
    return with_end_of_text("bpe", GPT2_PATTERN, [_unspell(spelling) for spelling in spellings])


def read_huggingface_tokenizer(folder: Path) -> Tokenizer:
    """A GPT-2-style tokenizer, from `tokenizer.json`, or else `vocab.json` and `merges.txt`."""
    if not (folder / "tokenizer.json").exists():
        if not (folder / "vocab.json").exists() or not (folder / "merges.txt").exists():
            raise UserError(f"{folder} has no tokenizer.json, and no vocab.json with merges.txt.")
        lines = (folder / "merges.txt").read_text("utf-8-sig").splitlines()
        merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
        return _from_merges(read_json(folder / "vocab.json"), merges, folder)

    record = read_json(folder / "tokenizer.json")
    splitter = record.get("pre_tokenizer") or {}
    settings = {
        "model": (record["model"].get("type", "BPE"), "BPE"),
        "normalizer": (record.get("normalizer"), None),
        "pre_tokenizer": (splitter.get("type"), "ByteLevel"),
        "add_prefix_space": (splitter.get("add_prefix_space", False), False),
        "use_regex": (splitter.get("use_regex", True), True),
    }
    for name, (found, supported) in settings.items():
        if found != supported:
            raise UserError(
                f"{folder / 'tokenizer.json'} has {name} = {json.dumps(found)}. lm reads only "
                "GPT-2's kind of byte-level BPE."
            )
    added = {token["content"]: token["id"] for token in record.get("added_tokens", [])}
    merges = [m.split(" ") if isinstance(m, str) else m for m in record["model"]["merges"]]
    return _from_merges(record["model"]["vocab"] | added, merges, folder)


def _from_merges(
    vocabulary: Mapping[str, int], merges: Sequence[Sequence[str]], folder: Path
) -> Tokenizer:
    merged = dict.fromkeys("".join(pair) for pair in merges)
    missing = [s for s in (END_OF_TEXT, *_BYTE_OF, *merged) if s not in vocabulary]
    if missing:
        raise UserError(f"The vocabulary in {folder} has no token {missing[0]!r}.")
    order = [vocabulary[spelling] for spelling in merged]
    if order != sorted(order) or sorted(vocabulary.values()) != list(range(len(vocabulary))):
        raise UserError(f"The ids in {folder} do not follow its merges, which tiktoken needs.")
    special = {s for s in vocabulary if s not in merged and s not in _BYTE_OF}
    spellings = sorted(vocabulary, key=vocabulary.__getitem__)
    tokens = tuple(s.encode() if s in special else _unspell(s) for s in spellings)
    special_ids = frozenset(vocabulary[spelling] for spelling in special)
    return Tokenizer("bpe", GPT2_PATTERN, tokens, vocabulary[END_OF_TEXT], special_ids)


def _unspell(spelling: str) -> bytes:
    return bytes(map(_BYTE_OF.__getitem__, spelling))
