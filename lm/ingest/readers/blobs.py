"""Taking base64 out of text, where it stands for a picture, a font or an attachment."""

import re

SHORTEST_BLOB = 1000  # characters, unless it is in a data: address
_LETTER = "[A-Za-z0-9+/]"
_FULL_LINE = rf"{_LETTER}{{60,}}+\n[ \t]*+"
_ADDRESS = re.compile(
    r"data:[\w/+.=;-]{0,99};base64,(?=[\w+/%]{40})"
    rf"""(?:{_FULL_LINE}(?={_LETTER}++[=\n"')]))*[A-Za-z0-9+/%_-]*=*"""
)
# This looks only at every so many characters. A search from each would take longer than tokenizing.
_INSIDE = rf"(?:{_LETTER}{{0,60}}+\n[ \t]*+)?{_LETTER}{{60}}"
_HAS_NO_BLOB = re.compile(rf"(?s)(?:(?!{_INSIDE}).{{1,{SHORTEST_BLOB // 2}}}+)*+")
_BLOB = re.compile(rf"(?m)(?:{_LETTER}{{60,}}+(?:\n[ \t]*+)?)++(?:{_LETTER}*+(?:=+|$))?")


def without_blobs(text: str) -> str:
    if ";base64," in text:
        text = _ADDRESS.sub("", text)
    if len(text) < SHORTEST_BLOB or _HAS_NO_BLOB.fullmatch(text):
        return text
    return _BLOB.sub(_unless_text, text)


def may_end_in_a_blob(text: str) -> bool:
    return bool(_BLOB.fullmatch(text[-60:]))


def _unless_text(found: re.Match[str]) -> str:
    """Digits, hashes and DNA use the same letters. A key stays, to be masked and counted as one."""
    run = found[0]
    before = found.string[max(0, found.start() - 200) : found.start()]
    is_mixed = all(re.search(letters, run) for letters in ("[G-Z]", "[g-z]", "[0-9]"))
    return "" if len(run) >= SHORTEST_BLOB and is_mixed and "PRIVATE KEY" not in before else run
