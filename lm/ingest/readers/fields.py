"""The fields of a row or a turn beside its text. Each is a mark, is harmless, or is refused."""

import re
from collections.abc import Collection, Iterator, Sequence

from lm.errors import UserError
from lm.ingest.readers.rows import Row, fold

# Fields that say whether to learn from a reply, and fields that say whether not to.
_WEIGHTS = ("weight", "loss_weight", "sample_weight")
_LEARN_IF = (
    *(*_WEIGHTS, "loss", "loss_mask", "step_loss_mask", "learn", "train", "training", "trainable"),
    *("label", "kto_tag", "desirable", "correct", "is_correct"),
)
_CLASSES = ("label", "correct")  # whose 0 may be a class, or the number of a choice
_LEARN_UNLESS = ("masked", "skip", "ignore", "exclude", "deleted")
_MARKS = (*_LEARN_IF, *_LEARN_UNLESS)
_TRUTHS = ("true", "false")
_YES, _NO = ("true", "yes", "1", "1.0"), ("false", "no", "0", "0.0")
# These would change the prompt, and sampling has no way to give them.
PARTS_OF_A_PROMPT = (
    *("tools", "functions", "documents", "chat_template_kwargs", "enable_thinking"),
    *("image", "images", "audio", "audios", "video", "videos"),
)
# Where a row came from and what it is about. A name may have words before one of these.
_DESCRIPTIONS = re.compile(
    r"""(.*[ _-])?(
        u?u?ids?|idx|index|key|hash|n|no|num|number|row|line|file|path|url|link|sources?|origin
        |dataset|subset|split|version|licen[cs]e|category|categories|topics?|subject|domain|task
        |type|kind|genre|tags?|title|name|author|creator|annotator|user|model|generator|lang|language
        |locale|country|difficulty|level|meta|metadata|info|notes?|comments?|date|time|timestamp
        |created|updated|at|count|length|len|tokens|words|turns|usage|seed|temperature
        |views|skip_prompt_formatting|parallel_tool_calls
    )_*|__.*__|unnamed:.*|""",
    re.VERBOSE,
)
_VERDICTS = re.compile(r"rejected|bad|wrong|incorrect|undesirable|thumbs[ _-]?down|disliked?")


class UnknownField(UserError):
    """It is no broken row, since --skip-broken would then pass over nearly every row."""


class Fields:
    """`used` are those that are read, and `ignored` those that the user called harmless."""

    def __init__(self, row: Row, used: Collection[str], ignored: Collection[str]):
        known = {fold(part) for name in (*used, *ignored) for part in (name, name.split(".")[0])}
        self._row = row
        self._names = [
            str(name)
            for name, value in row.values.items()
            if fold(name) not in known and not _is_empty(value)
        ]

    def say_to_learn(self, in_any_table: bool = False) -> bool:
        """In a table that is not made for chats, only a weight's 0 is sure to mean no."""
        verdicts = list(self._verdicts(in_any_table))  # Each is checked.
        return all(verdicts)

    def check_prompt_is_whole(self) -> None:
        if parts := [name for name in self._names if fold(name) in PARTS_OF_A_PROMPT]:
            raise self._row.error(
                f"{parts[0]} belongs to the prompt, and lm prompts a model with turns of text "
                f"alone. To train without it, add --ignore-columns {parts[0]}"
            )

    def check_the_rest_is_harmless(self, said: Sequence[str]) -> None:
        """`said` is the conversation's text, which a field may repeat."""
        unknown = [
            name
            for name in self._names
            if _plain(name) not in _MARKS
            and not _describes(name, self._row.values[name])
            and not _repeats(self._row.values[name], said)
        ]
        if unknown:
            raise UnknownField(
                f"{self._row.place}: lm does not know whether {' or '.join(unknown):.200} should "
                "change what is learned. If not, add --ignore-columns "
                f"{','.join(unknown):.200}."
            )

    def _verdicts(self, in_any_table: bool) -> Iterator[bool]:
        for name in self._names:
            if (mark := _plain(name)) not in _MARKS:
                continue
            value = fold(self._row.values[name])
            is_wanted = (value in _YES) == (mark in _LEARN_IF)
            may_be_a_class = mark in _CLASSES or (in_any_table and mark not in _WEIGHTS)
            is_sure = is_wanted or value in _TRUTHS or not may_be_a_class
            if value not in (*_YES, *_NO) or not is_sure:
                raise UnknownField(
                    f"{self._row.place}: {name} is {value!r:.40}. If it says whether to learn the "
                    f"reply, write true or false. If not, add --ignore-columns {name}."
                )
            yield is_wanted


def with_other_uses(rows: Sequence[Row]) -> set[str]:
    """The columns that have a mark's name and hold other things, such as three classes."""
    cells = [(name, value) for row in rows for name, value in row.values.items()]
    others = {
        name
        for name, value in cells
        if _plain(name) in _MARKS and not (_is_empty(value) or fold(value) in (*_YES, *_NO))
        if not (_plain(name) in _WEIGHTS and re.fullmatch(r"[\d.]+", fold(value)))
    }
    return others - {name for name, value in cells if name in others and fold(value) == "false"}


def _plain(name: str) -> str:
    return fold(name).strip("_")


def _describes(name: str, value: object) -> bool:
    is_a_verdict = isinstance(value, str) and _VERDICTS.fullmatch(fold(value))
    return bool(_DESCRIPTIONS.fullmatch(fold(name))) and not is_a_verdict


def _is_empty(value: object) -> bool:
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}")
    return value is None or value != value or value in ([], {})  # pandas writes NaN for none.


def _repeats(value: object, said: Sequence[str]) -> bool:
    """Whether it is one of the turns again, or all of them in some format."""
    if not isinstance(value, str):
        return False
    lines = [line.strip() for text in said for line in text.splitlines()]
    return value.strip() in map(str.strip, said) or all(line in value for line in lines)
