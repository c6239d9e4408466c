"""Finding keys and passwords in text.

Trying every pattern at every place would be slower than tokenizing. So patterns are tried only at
long words and at three characters that are rare in prose, all of which can be found at once.
"""

import re
from collections.abc import Iterator

import numpy as np

MASK = "[REDACTED]"
LONGEST = 20_000  # characters; a private key of 16,384 bits has 12,600

Extent = tuple[int, int]

# Keys that are known by their form alone. Each has 23 characters or more, so it is a long word.
_KEY = re.compile(
    rb"""(?: (?<![A-Za-z0-9]) | (?<=\\[nt]) | (?<=%3D) ) (?:
        sk-(?:proj|ant|or|svcacct|admin)-[\w-]{20,400}           # OpenAI, Anthropic, OpenRouter
      | sk-[\w-]{0,100}[A-Za-z0-9]{20}[\w-]{0,300}
      | (?:gh[pousr]|hf|gsk|npm|r8|do[opr]_v1|shp(?:at|ss)|whsec|[sr]k_(?:live|test)|lin_api|ntn)
        _[A-Za-z0-9]{20,400}                                     # GitHub, Hugging Face, Stripe, ...
      | (?:github_pat_|glpat-|pypi-AgE|dckr_pat_|wandb_v1_|lsv2_(?:pt|sk)_|hv[sb]\.)[\w-]{20,1000}
      | (?:xai|pplx|tvly)-[A-Za-z0-9]{30,400} | dapi[0-9a-f]{32}
      | x(?:ox[abeprs]|app)-\d[\w-]{17,400} | hooks\.slack\.com/services/[\w/]{20,400}
      | discord(?:app)?\.com/api/webhooks/[\w/-]{30,400}
      | (?i:AIza)[\w-]{30,400} | GOCSPX-[\w-]{20,400} | ya29\.[\w.-]{20,4000}           # Google
      | SG\.[\w-]{20,30}\.[\w-]{30,60} | \d{8,10}:AA[\w-]{30,40}               # SendGrid, Telegram
      | AGE-SECRET-KEY-1[A-Z0-9]{50,70}
      | eyJ[\w-]{10,1000}\.eyJ[\w-]{8,8000}\.[\w-]{10,1000}                    # JSON Web Tokens
    )""",
    re.VERBOSE,
)
_AWS_KEY = re.compile(rb"(?<![A-Z0-9])AKIA[A-Z0-9]{16}(?![A-Za-z0-9])")
_PRIVATE_KEY = re.compile(
    rb"""-----BEGIN\ [A-Z0-9 ]{0,20}PRIVATE\ KEY(?:\ BLOCK)?----- (?:
        (?>(?:(?!-----).){0,400}?[A-Za-z0-9+/]{24}) (?:(?!-----).){0,16000}+
        -----END\ [A-Z0-9 ]{1,40}-----
      | (?:(?:[\s>]|\\[nr]){0,40}[A-Za-z0-9+/=]{24,4000}+){1,250}  # one that is cut short
    )""",
    re.VERBOSE | re.DOTALL,
)
_URL_PASSWORD = re.compile(rb"://[\w.%+-]{0,100}:([^\s@/\"'`<>]{1,400})@[\w\[]")

# Others are known by what they are called.
_PASSWORD_NAMES = (b"password", b"passwd", b"passphrase", b"pwd", b"_pass")
_NAMES = (*_PASSWORD_NAMES, b"key", b"token", b"secret", b"_auth", b"key_base", b"&sig")
_QUOTES = b" \t\"'`*\\"
_VALUE = re.compile(rb"""[:=]>?[ \t"'`*\\]{0,20}([^\s"'`\\]{8,4000})""")
_KEY_VALUE = re.compile(rb"[\w+/~-][\w+/.~-]{14,4000}[\w+/~-]={0,2}")
_INTRODUCTION = re.compile(
    rb"""(?i)(?:bearer|:\ basic|(?:key|token|secret|password)(?:\ (?:for\ \w+\ )?is:?)?)
    [\s"'`*]{1,4}\Z""",
    re.VERBOSE,
)
_TOLD_PASSWORD = re.compile(  # in a sentence, an XML element or a table
    rb"""assword(?: is:?|>|[ *]*\|)[ "'`*]{0,9}([^\s"'`<|*]{7,400}[^\s"'`<|*.,;])"""
)
_CODE = re.compile(rb"[$<{%\[(/]|[\w.]+[(\[]|[A-Za-z_]\w*(\.[A-Za-z_]\w*)+\W*\Z")
_CHANGE_OF_KIND = re.compile(rb"[a-z](?=[A-Z])|[A-Za-z](?=\d)|\d(?=[A-Za-z])")
_LETTER, _DIGIT = re.compile(rb"[A-Za-z]"), re.compile(rb"\d")

_BEFORE_WORDS = np.array(ord("*"), np.int8)  # below it are spaces, quotes and non-ASCII bytes
_WORD = re.compile(rb"[+-\x7f]*")
_WORD_BYTES = bytes(range(ord("+"), 0x80))
_WORDS_AS_X = bytes.maketrans(_WORD_BYTES, b"x" * len(_WORD_BYTES))
_LONG_WORD = 23
_LONGEST_NAME = 24  # bytes before a : or a = that are looked at
_WORTH_NUMPY = 20_000  # bytes; between reads of small files, its calls are slow to start


def masked(text: str) -> str:
    return mask_and_count(text)[0]


def mask_and_count(text: str) -> tuple[str, int]:
    kept = []
    at = 0
    for start, end in find(text):
        kept.append(text[at:start])
        at = end
    if not kept:
        return text, 0
    return MASK.join([*kept, text[at:]]), len(kept)


def find(text: str, after: int = 0) -> list[Extent]:
    """The secrets' places, in order and apart. The text before `after` is only context."""
    data = text.encode("utf-8", "surrogatepass")
    if not (in_bytes := [*_at_long_words(data), *_at_rare_characters(data)]):
        return []
    spans: list[Extent] = []
    byte = character = 0

    def advance(to: int) -> int:
        nonlocal byte, character
        character += len(data[byte:to].decode("utf-8", "surrogatepass"))
        byte = to
        return character

    for start, end in sorted(in_bytes):
        if start >= byte:
            spans.append((advance(start), advance(end)))
        elif end > byte:
            spans[-1] = spans[-1][0], advance(end)
    return [(max(start, after), end) for start, end in spans if end > after]


def _at_long_words(data: bytes) -> Iterator[Extent]:
    """With a bit for each byte, a word of 23 characters fills two whole bytes, wherever it lies."""
    if len(data) < _WORTH_NUMPY and b"x" * _LONG_WORD not in data.translate(_WORDS_AS_X):
        return
    in_words = np.packbits(np.frombuffer(data, np.int8) > _BEFORE_WORDS).tobytes()
    end = 0
    while (found := in_words.find(b"\xff\xff", end // 8)) >= 0:
        near = max(0, 8 * found - 8)
        start = near + len(data[near : 8 * found].rstrip(_WORD_BYTES))
        end = _WORD.match(data, start).end()  # type: ignore[union-attr]
        if end - start < _LONG_WORD:
            continue
        for key in _KEY.finditer(data, start, end):
            yield key.span()
        value = _KEY_VALUE.match(data, start, end)
        if value and _DIGIT.search(value[0]) and _is_random(value[0]):
            before = data[max(0, start - 40) : start]
            if _INTRODUCTION.search(before) and b"public" not in before[-20:].lower():
                yield value.span()


def _at_rare_characters(data: bytes) -> Iterator[Extent]:
    at = -1
    while (at := data.find(b"K", at + 1)) >= 0:
        if data.startswith(b"KIA", at) and (key := _AWS_KEY.match(data, max(0, at - 1))):
            yield key.span()
        elif data.startswith((b"KEY-----", b"KEY BLOCK-----"), at):
            start = data.rfind(b"-----BEGIN", max(0, at - 40), at)
            if start >= 0 and (key := _PRIVATE_KEY.match(data, start)):
                yield key.span()
    while (at := data.find(b"assword", at + 1)) >= 0:
        told = _TOLD_PASSWORD.match(data, at)
        if told and _LETTER.search(told[1]) and _DIGIT.search(told[1]) and not _CODE.match(told[1]):
            yield told.span(1)
    for sign in b":=":
        while (at := data.find(sign, at + 1)) >= 0:
            name = data[at - _LONGEST_NAME if at > _LONGEST_NAME else 0 : at].rstrip(_QUOTES)
            if name.lower().endswith(_NAMES):
                yield from _assigned(data, at, name)
            elif (url := _URL_PASSWORD.match(data, at)) and not _is_stand_in(url[1]):
                yield url.span(1)


def _assigned(data: bytes, at: int, name: bytes) -> Iterator[Extent]:
    """The value after the `:` or `=` that is `at`, unless it is code or an ordinary word."""
    if not (value := _VALUE.match(data, at)) or b"public" in name.lower():
        return
    start = value.start(1)
    if name.lower().endswith(_PASSWORD_NAMES):
        is_quoted = data[start - 1] in b"\"'`"
        is_in_environment = name[-3:].isupper() and start == at + 1  # as in DB_PASSWORD=...
        password = value[1] if is_quoted or is_in_environment else value[1].rstrip(b".,;)")
        is_mixed = _LETTER.search(password) and _DIGIT.search(password)
        if (is_mixed or is_in_environment) and len(password) >= 8 and not _CODE.match(password):
            yield start, start + len(password)
            return
    if (key := _KEY_VALUE.match(data, start)) and _is_random(key[0]):
        yield key.span()


def _is_random(word: bytes) -> bool:
    """Names in code change between letters, capitals and digits less often."""
    word = max(word.split(b"."), key=len)
    if len(word) < 16:
        return False
    changes = len(_CHANGE_OF_KIND.findall(word))
    if _DIGIT.search(word):
        return changes >= max(3, len(word) / 8)
    return changes >= max(5, len(word) / 5)


def _is_stand_in(password: bytes) -> bool:
    """As manuals and programs write them."""
    usual = (b"password", b"passwd", b"pass", b"pwd", b"secret", MASK.lower().encode())
    return password.lower() in usual or password.startswith((b"$", b"{", b"%s", b"%(", b"***"))
