"""A tokenizer as one of llama.cpp's two: its byte-level BPE, or its SentencePiece."""

from gguf import GGUFWriter, TokenType

from lm.errors import UserError, log
from lm.tokenizer import bytelevel
from lm.tokenizer.base import Tokenizer
from lm.tokenizer.bytelevel import (
    DIGITS_APART,
    GPT2_PATTERN,
    LLAMA_PATTERN,
    MATCHING,
    QWEN_PATTERN,
    spell,
    steps_of,
)
from lm.tokenizer.contents import spellings_in
from lm.upgrades import Json

# A file cannot hold the expression that splits text into words, only llama.cpp's name for it.
PRE_TOKENIZERS = {
    GPT2_PATTERN: "gpt-2",
    DIGITS_APART: "smollm",
    QWEN_PATTERN: "qwen2",
    LLAMA_PATTERN: "llama-bpe",
}
# llama.cpp stops at these by their spelling, so they need none of the file's three end ids.
_KNOWN_ENDS = {b"<|endoftext|>", b"<|end_of_text|>", b"<|im_end|>", b"<|eot_id|>", b"<|eom_id|>"}
# llama.cpp refuses a BPE with no merges. UTF-8 never has this byte.
_UNUSED_MERGE = (spell(b"\xff"), spell(b"\xff"))
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_METASPACE = {"type": "Metaspace", "replacement": "▁", "split": False}
_FIRST_SPACE = {"type": "Prepend", "prepend": "▁"}


def add_vocabulary(writer: GGUFWriter, tokenizer: Tokenizer, size: int) -> None:
    """Its first `size` ids. What llama.cpp would run otherwise is refused."""
    record = tokenizer.huggingface_record()
    model = record["model"]
    spellings = spellings_in(record)
    if (
        "merges" not in model
        or model.get("continuing_subword_prefix")
        or model.get("end_of_word_suffix")
    ):
        raise _refusal(f"cannot run this {tokenizer.kind} tokenizer")
    if len(tokenizer.prefix) > 1:
        raise _refusal(f"cannot put {len(tokenizer.prefix)} tokens before each text")
    for token in record["added_tokens"]:
        # Only a chat template can write end-of-text.
        is_used = token["id"] != tokenizer.end_of_text or tokenizer.chat_template
        flags = [flag for flag in MATCHING if token[flag]]
        if token["normalized"] and _FIRST_SPACE in steps_of(record.get("normalizer")):
            flags.append("normalized")  # It is then found only after a space.
        if is_used and flags:
            raise _refusal(f"cannot set {flags[0]} for the token {token['content']!r}")

    # Control tokens are not printed. User-defined ones are, and any text can spell them.
    types = dict.fromkeys(tokenizer.added_tokens.values(), TokenType.CONTROL)
    types |= dict.fromkeys(tokenizer.metadata.not_special, TokenType.USER_DEFINED)
    if tokenizer.kind == "char":
        spellings = [s if i in types else spell(s.encode()) for i, s in enumerate(spellings)]
        # Each is built a byte at a time. llama.cpp needs no tokens for the steps between.
        characters = (s for i, s in enumerate(spellings) if i not in types)
        merges = dict.fromkeys((c[:n], c[n]) for c in characters for n in range(1, len(c)))
        _add_merges(writer, GPT2_PATTERN, list(merges))
    elif bytelevel.is_byte_level(record):
        _add_byte_level(writer, record, [s for i, s in enumerate(spellings) if i not in types])
    else:
        _add_sentencepiece(writer, record, tokenizer, spellings[:size])
        types |= {model["vocab"][byte]: TokenType.BYTE for byte in _BYTES}
    writer.add_token_list(spellings[:size])
    writer.add_token_types([types.get(i, TokenType.NORMAL) for i in range(len(spellings))][:size])
    _add_start_and_ends(writer, tokenizer, size)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def _refusal(reason: str) -> UserError:
    return UserError(f"llama.cpp {reason}. Export to a folder instead.")


def _add_merges(writer: GGUFWriter, pattern: str, merges: list[tuple[str, str]]) -> None:
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(PRE_TOKENIZERS[pattern])
    writer.add_token_merges([" ".join(pair) for pair in merges or [_UNUSED_MERGE]])


def _add_byte_level(writer: GGUFWriter, record: Json, ordinary: list[str]) -> None:
    model = record["model"]
    pattern = bytelevel.pattern_of(record)
    forms = [step["type"] for step in steps_of(record.get("normalizer"))]
    if pattern is None or forms not in ([], ["NFC"]):
        raise _refusal("cannot normalise and split text as this tokenizer does")
    # For Llama 3 alone, llama.cpp looks a whole word up before merging.
    differs = bool(model.get("ignore_merges")) != (pattern == LLAMA_PATTERN)
    if differs and (words := bytelevel.unreached(model, ordinary)):
        raise _refusal(f"would split some words otherwise, such as {next(iter(words))!r}")
    if forms:
        log.info("Note: llama.cpp does not normalise text, so give it prompts in NFC form.")
    _add_merges(writer, pattern, bytelevel.merges_of(model))


def _add_sentencepiece(
    writer: GGUFWriter, record: Json, tokenizer: Tokenizer, spellings: list[str]
) -> None:
    """llama.cpp joins the neighbours that spell the token with the best score."""
    model = record["model"]
    scheme = _prepend_scheme(record)
    words = [s for s in model["vocab"] if s not in tokenizer.added_tokens]
    has_bytes = model.get("byte_fallback") and model["vocab"].keys() >= set(_BYTES)
    if not (scheme and has_bytes) or 2 in bytelevel.unreached(model, words).values():
        raise _refusal("cannot normalise and split text as this tokenizer does")
    if scheme == "first" and (tokenizer.chat_template or tokenizer.metadata.not_special):
        raise _refusal("would put a space after each special or added token, unlike this model")
    ranks: dict[str, int] = {}
    for rank, (left, right) in enumerate(bytelevel.merges_of(model)):
        ranks.setdefault(left + right, rank)
    writer.add_tokenizer_model("llama")
    writer.add_add_space_prefix(scheme != "never")
    writer.add_token_scores([-float(ranks.get(s, len(model["merges"]))) for s in spellings])


def _prepend_scheme(record: Json) -> str | None:
    """Where it puts a space, in Metaspace's words. None if it does more than mark the spaces."""
    steps = steps_of(record.get("normalizer")) + steps_of(record.get("pre_tokenizer"))
    if steps == [_FIRST_SPACE, _SPACES]:
        return "always"
    if steps == [_SPACES]:
        return "never"
    if len(steps) == 1 and steps[0].items() >= _METASPACE.items():
        return steps[0].get("prepend_scheme")
    return None


def _add_start_and_ends(writer: GGUFWriter, tokenizer: Tokenizer, size: int) -> None:
    """llama.cpp would take id 11 for a start or an end that the file lacks."""
    ends = [i for i in dict.fromkeys((tokenizer.eos, *sorted(tokenizer.end_ids))) if i < size]
    if not ends or any(i >= size for i in tokenizer.prefix):
        raise UserError(
            f"The model has no embedding for its {'start' if ends else 'end'} token, which "
            "llama.cpp needs. Export to a folder instead."
        )
    # A chat template may write the start token, even where the tokenizer does not.
    named = tokenizer.metadata.named.get("bos_token", tokenizer.end_of_text)
    writer.add_bos_token_id(next(i for i in (*tokenizer.prefix, named, *ends) if i < size))
    writer.add_add_bos_token(bool(tokenizer.prefix))
    writer.add_eos_token_id(ends[0])
    others = [i for i in ends[1:] if tokenizer.piece(i) not in _KNOWN_ENDS]
    for add, token in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
        add(token)
    if len(others) > 2:
        raise _refusal(
            f"takes three end tokens at most, and would run past {tokenizer.decode([others[2]])!r}"
        )
