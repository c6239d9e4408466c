"""Which class a label names. Training, validation and scoring all go by this one rule."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from decimal import Decimal

from lm.errors import UserError
from lm.ingest.readers.rows import BrokenRow

# What spreadsheets, pandas, R, databases and benchmarks write for a row that has no label.
_MISSING = frozenset(
    ["", "-", "?", "-1", "na", "n/a", "#na", "#n/a", "<na>", "nan", "-nan", "null", "none", "\\n"]
)
_NUMBER = re.compile(r"[+-]?(\d{1,30}(\.\d{0,30})?|\.\d{1,30})(e[+-]\d\d)?")
_MOST_LISTED = 20
MOST_GRADES = 11  # 0 to 5 stars, in halves. Any other fractions are taken for a measurement.


class Classes:
    def __init__(self, names: Iterable[str] = ()):
        self._names: set[str] = set()
        self._by_key = defaultdict[str, list[str]](list)
        for name in names:
            self.add(name)

    def add(self, name: str) -> None:
        self._names.add(name)
        self._by_key[_key(name)].append(name)

    def find(self, label: str) -> str | None:
        """The class that is spelled so, or else the only one that is spelled alike."""
        if label in self._names:
            return label
        alike = self._by_key.get(_key(label), [])
        return alike[0] if len(alike) == 1 else None

    def look_alikes(self, label: str) -> Sequence[str]:
        return self._by_key.get(_key(label), [])


def is_missing(label: str) -> bool:
    """Unless a model has a class of that name."""
    return _key(label) in _MISSING


def are_same_classes(labels: Sequence[str], names: Sequence[str]) -> bool:
    return len(labels) == len(names) and set(map(Classes(names).find, labels)) == set(names)


def named_on_purpose(names: Sequence[str]) -> list[str]:
    """Those of a model's classes that a table alone would not give."""
    classes = Classes(names)
    return sorted(
        name
        for name in names
        if is_missing(name) or _is_fraction(name) or len(classes.look_alikes(name)) > 1
    )


def no_class(label: str, place: str, names: Sequence[str]) -> BrokenRow:
    if is_missing(label):
        return BrokenRow(f"{place}: the label {label!r:.60} means that the row has none.")
    return BrokenRow(
        f"{place}: the label {label!r:.60} was not seen in training, which had {listed(names)}."
    )


def check_numbers(spellings: Collection[Collection[str]], named: Collection[str]) -> None:
    """`spellings` has each class's. Those that the user `named` are beyond doubt."""
    way_on = "name all the classes, as in lm train's model.labels=0.5,1,1.5."
    fractions = [each for each in spellings if _is_fraction(min(each))]
    fractions = [each for each in fractions if set(each).isdisjoint(named)]
    if not fractions:
        return
    if alike := next((each for each in fractions if len(each) > 1), None):
        raise UserError(
            f"The labels {listed(sorted(alike))} may be one number, or different codes. Spell "
            f"them alike, or {way_on}"
        )
    labels = [min(each) for each in spellings]
    numbers = [number for label in labels if (number := _number(label)) is not None]
    are_grades = len(numbers) <= MOST_GRADES and all(2 * n == int(2 * n) for n in numbers)
    if len(numbers) == len(labels) and not are_grades:
        raise UserError(
            f"The labels look like a measurement, with {len(labels):,} different numbers "
            f"({listed(labels)}). A classifier does not know that one is near another. Round them "
            f"to a few classes, or if each is a class, {way_on}"
        )


def listed(labels: Sequence[str]) -> str:
    shown = ", ".join(f"{label!r:.60}" for label in labels[:_MOST_LISTED])
    return f"{shown}, ..." if len(labels) > _MOST_LISTED else shown


def _key(label: str) -> str:
    """Without letter case, spacing, invisible characters, or the way a number is written."""
    text = unicodedata.normalize("NFKC", label).casefold().replace("\N{MINUS SIGN}", "-")
    text = " ".join("".join(c for c in text if unicodedata.category(c) != "Cf").split())
    if not _NUMBER.fullmatch(text):
        return text
    digits = f"{Decimal(text) or Decimal():f}"  # -0 is 0
    return digits.rstrip("0").removesuffix(".") if "." in digits else digits


def _number(label: str) -> Decimal | None:
    text = _key(label).replace(",", ".")  # Much of the world writes a decimal comma.
    return Decimal(text) if _NUMBER.fullmatch(text) else None


def _is_fraction(label: str) -> bool:
    number = _number(label)
    return number is not None and number != int(number)
