"""A tokenizer as llama.cpp's byte-level BPE, which also runs our bytes and characters."""

from collections.abc import Mapping
from itertools import pairwise

from gguf import GGUFWriter, TokenType

from lm.errors import UserError, log, some
from lm.tokenizer.base import Tokenizer
from lm.tokenizer.bpe import BpeTokenizer
from lm.tokenizer.huggingface import (
    DIGITS_APART,
    GPT2_PATTERN,
    LLAMA_PATTERN,
    QWEN_PATTERN,
    spell,
)

Merge = tuple[bytes, bytes]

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
_UNUSED_MERGE = (b"\xff", b"\xff")


def add_vocabulary(writer: GGUFWriter, tokenizer: Tokenizer, size: int) -> None:
    """Its first `size` ids. What llama.cpp cannot run is refused."""
    if not isinstance(tokenizer, BpeTokenizer):
        raise UserError(f"lm cannot write a {tokenizer.kind} tokenizer in a GGUF file.")
    # No merge of bytes or characters spans two words, so any split suits them.
    pattern = tokenizer.pattern if tokenizer.kind == "bpe" else GPT2_PATTERN
    if pattern not in PRE_TOKENIZERS:
        raise UserError(
            f"llama.cpp cannot split text as this tokenizer does ({pattern:.60}), only as GPT-2's, "
            "SmolLM's, Llama 3's or Qwen's do. The model still works in lm."
        )
    if len(tokenizer.prefix) > 1:
        raise UserError(
            f"This tokenizer puts {len(tokenizer.prefix)} tokens before each text, and llama.cpp "
            "puts one at most. Export to a folder instead."
        )
    if tokenizer.normalizer:
        log.info(
            "Note: llama.cpp does not normalise text, so give it prompts in Unicode's %s form.",
            tokenizer.normalizer,
        )

    tokens = tokenizer.tokens[:size]
    ranks = {token: i for i, token in enumerate(tokens) if i not in tokenizer.special}
    if tokenizer.kind == "char":
        merges = _character_merges(ranks)
    else:  # For Llama 3 alone, llama.cpp looks a whole word up before merging, as tiktoken does.
        merges = _bpe_merges(ranks, warn=pattern != LLAMA_PATTERN)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(PRE_TOKENIZERS[pattern])
    writer.add_token_list(
        [t.decode() if i in tokenizer.special else spell(t) for i, t in enumerate(tokens)]
    )
    writer.add_token_types(_token_types(tokenizer)[:size])
    writer.add_token_merges([f"{spell(a)} {spell(b)}" for a, b in merges or [_UNUSED_MERGE]])
    _add_start_and_ends(writer, tokenizer, size)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def _token_types(tokenizer: BpeTokenizer) -> list[TokenType]:
    """Control tokens are not printed. User-defined ones are, and any text can spell them."""
    types = dict.fromkeys(tokenizer.added_tokens.values(), TokenType.CONTROL)
    types |= dict.fromkeys(tokenizer.metadata.not_special, TokenType.USER_DEFINED)
    return [types.get(i, TokenType.NORMAL) for i in range(tokenizer.vocab_size)]


def _add_start_and_ends(writer: GGUFWriter, tokenizer: BpeTokenizer, size: int) -> None:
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
    others = [i for i in ends[1:] if tokenizer.tokens[i] not in _KNOWN_ENDS]
    for add, token in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
        add(token)
    if others[2:]:
        log.warning(
            "Warning: a GGUF file names three end tokens at most, so llama.cpp may run past %s.",
            ", ".join(repr(tokenizer.decode([i])) for i in others[2:]),
        )


def _bpe_merges(ranks: Mapping[bytes, int], *, warn: bool) -> list[Merge]:
    """Recovers the list of merges, which tiktoken does without.

    Wherever a token is formed, its bytes merge as they would alone, so its last merge is the same.
    """
    splits = [_before_last_merge(token, ranks) for token in ranks if len(token) > 1]
    if warn and (unreached := [b"".join(parts) for parts in splits if len(parts) > 2]):
        log.warning(
            "Warning: no merges give %s, such as %r, so llama.cpp splits those words further.",
            some(len(unreached), "token"),
            unreached[0].decode(errors="replace"),
        )
    return [(parts[0], parts[1]) for parts in splits if len(parts) == 2]


def _before_last_merge(token: bytes, ranks: Mapping[bytes, int]) -> list[bytes]:
    """Two parts, or more if merging stops short of the token."""
    parts = [token[n : n + 1] for n in range(len(token))]
    while len(parts) > 2:
        found = [(ranks[a + b], n) for n, (a, b) in enumerate(pairwise(parts)) if a + b in ranks]
        if not found:
            break
        _, n = min(found)
        parts[n : n + 2] = [parts[n] + parts[n + 1]]
    return parts


def _character_merges(characters: Mapping[bytes, int]) -> list[Merge]:
    """Builds each character a byte at a time. llama.cpp needs no tokens for the steps between."""
    steps = ((c[:n], c[n : n + 1]) for c in characters for n in range(1, len(c)))
    return list(dict.fromkeys(steps))
