"""How to find the words of a text. The references' script decides, and never an answer's."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

import regex

_UNSPACED = (  # These scripts put no space between words.
    r"\p{Han}\p{Hiragana}\p{Katakana}\N{KATAKANA-HIRAGANA PROLONGED SOUND MARK}"
    r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
)
_WORD = regex.compile(
    rf"(?V1)[[{_UNSPACED}]&&[\p{{L}}\p{{N}}]]\p{{M}}*|\p{{So}}"
    rf"|[[\p{{L}}\p{{N}}]--[{_UNSPACED}]][[[\p{{L}}\p{{N}}]--[{_UNSPACED}]]\p{{M}}\u200c\u200d]*"
)
_UNSPACED_LETTER = regex.compile(rf"([{_UNSPACED}]\p{{M}}*)")
LEAST_SHARE = 0.05  # of the letters. A few foreign names do not change a text's script.
BLEU_ORDER = 4
UNICODE_WORDS = "Unicode words, unstemmed; in a script with no spaces, each character"


@dataclass(frozen=True)
class Script:
    is_ascii: bool = True  # or so nearly that the scorers made for English serve
    bleu_tokenizer: str = "13a"  # sacreBLEU's name


ENGLISH = Script()


def script_of(references: Iterable[str]) -> Script:
    texts = list(references)
    joined = "".join(texts)
    letters = _count(r"\p{L}", joined)
    foreign = regex.sub(r"[\x00-\x7f]+", "", joined)
    enough = max(1, LEAST_SHARE * letters)
    if _count(r"\p{L}\p{M}", foreign) < enough:
        return ENGLISH
    # Korean joins endings to its words. sacreBLEU's tokenizers for it and Japanese need MeCab.
    by_character = _count(rf"{_UNSPACED}\p{{Hangul}}", foreign)
    if by_character >= enough:
        is_chinese = _count(r"\p{Han}", foreign) > (1 - LEAST_SHARE) * by_character
        return Script(False, "zh" if is_chinese else "char")
    is_latin = _count(r"\p{Latin}", joined) > letters / 2
    is_too_short = all(len(text.split()) < BLEU_ORDER for text in texts)
    return Script(False, "char" if is_too_short and not is_latin else "13a")


def unicode_words(text: str) -> list[str]:
    """Runs of letters and digits with their marks, and single characters where no space is put."""
    return list(_WORD.findall(folded(text)))


def spaced(text: str) -> str:
    """With spaces around each character of a script that has none."""
    return str(_UNSPACED_LETTER.sub(r" \1 ", text))


def folded(text: str) -> str:
    return unicodedata.normalize("NFC", text.casefold())


def _count(characters: str, text: str) -> int:
    return len(regex.sub(f"[^{characters}]+", "", text))
