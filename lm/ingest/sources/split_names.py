"""Which files of a folder are a data set's validation and test splits, going by their names.

The words are common ones, so a name counts only in the company that a data set gives it.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from lm.ingest.readers.compression import name_suffix
from lm.ingest.readers.tables import FORMATS

FileSplit = Literal["train", "validation", "test"]

_SPLITS: dict[str, FileSplit] = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "dev": "validation",
    "eval": "validation",
    "test": "test",
}
_NEED_A_TRAINING_SPLIT = ("dev", "eval")
_WORD = re.compile(rf"(?<![a-z])({'|'.join(_SPLITS)})(?![a-z])")
_STEMS = re.compile("train|val|dev|test")  # far quicker to look for
_NUMBERS = re.compile(r"[._ -]?(\d+-of-\d+(-[0-9a-f]{8,})?|v?\d+)")
_SHARD = re.compile(r"\d+-of-\d+")
_PLAIN = (".txt", ".text", ".raw", ".tokens")
_CODE = re.compile(
    r"\.(py[icx]?|ipynb|[cm]?[jt]sx?|[ch](pp|xx)?|cc|cs|cu|go|rs|java|kt|scala|swift|rb|php|lua|"
    r"r|m|sh|bat|ps1|sql|css|vue|ya?ml|toml|ini|cfg|conf|env|log|properties)"
)
_FIXTURES = re.compile(r"(^|/)(tests|testdata|fixtures|__tests__)/")
_ABOUT = re.compile(
    r"(readme|licen[sc]e|copying|notice|citation)(\.\w+)?|(dataset_\w+|state)\.json"
)


def _is_of_a_table(suffix: str) -> bool:
    """A .json file may as well hold a program's settings."""
    return suffix in FORMATS and suffix != ".json"


def may_name_a_split(path: str) -> bool:
    lowered = path.lower()
    return bool(_STEMS.search(lowered) and _WORD.search(lowered))


def is_about_the_folder(name: str) -> bool:
    """Such a file alone does not make a corpus."""
    return bool(_ABOUT.fullmatch(name.lower()))


class _Name(NamedTuple):
    """`wiki.valid.00.raw` is ("wiki.", "valid", ".raw"), since numbers are dropped."""

    before: str
    word: str
    after: str

    @staticmethod
    def of(name: str) -> "_Name | None":
        if not (words := list(_WORD.finditer(name))) or _CODE.fullmatch(name_suffix(name)):
            return None
        last = words[-1]
        return _Name(name[: last.start()], last[0], _NUMBERS.sub("", name[last.end() :]))

    @property
    def is_last(self) -> bool:
        """Whether only numbers and the file's type follow the word."""
        return not self.after or self.after.startswith(".")


@dataclass
class _Folder:
    """One that is named for a split."""

    files: int = 0
    has_code: bool = False
    has_only_tables: bool = True


@dataclass
class SplitNames:
    """Paths are relative to the source, with `/` between their parts."""

    splits: dict[str, FileSplit] = field(default_factory=dict)  # of held-out files and folders
    has_others: bool = False  # whether anything is left to train on

    @staticmethod
    def among(paths: Iterable[str]) -> "SplitNames":
        folders: dict[str, _Folder] = defaultdict(_Folder)
        files: dict[str, _Name] = {}
        training: dict[str, set[_Name]] = defaultdict(set)  # by folder
        count = 0
        for path in paths:
            parent, _, name = path.rpartition("/")
            if is_about_the_folder(name):
                continue
            count += 1
            if not may_name_a_split(path):
                continue
            for above in folders_above(path):
                if above.rpartition("/")[2].lower() in _SPLITS:
                    folder = folders[above]
                    suffix = name_suffix(name)
                    folder.files += 1
                    folder.has_code |= bool(_CODE.fullmatch(suffix))
                    folder.has_only_tables &= _is_of_a_table(suffix)
            if parsed := _Name.of(name.lower()):
                if _SPLITS[parsed.word] == "train":
                    training[parent].add(parsed)
                else:
                    files[path] = parsed
        for path, folder in folders.items():
            parent, _, name = path.rpartition("/")
            if _SPLITS[name.lower()] == "train" and not folder.has_code:
                training[parent].add(_Name("", "train", "/"))

        found = SplitNames()
        for path, folder in sorted(folders.items()):  # so that an outer folder comes first
            parent, _, name = path.rpartition("/")
            if not found.of(path) and _is_split_folder(path, folder, training[parent]):
                found.splits[path] = _SPLITS[name.lower()]
                count -= folder.files
        for path, parsed in files.items():
            if not found.of(path) and _is_split(path, parsed, training[path.rpartition("/")[0]]):
                found.splits[path] = _SPLITS[parsed.word]
                count -= 1
        found.has_others = count > 0
        return found

    def of(self, path: str) -> FileSplit | None:
        """The split that holds a file out, by its own name or by a folder's."""
        return next(filter(None, map(self.splits.get, (*folders_above(path), path))), None)


def folders_above(path: str) -> list[str]:
    """`a` and `a/b` for `a/b/c`."""
    return [path[: slash.start()] for slash in re.finditer("/", path)]


def _is_split_folder(path: str, folder: _Folder, training: set[_Name]) -> bool:
    word = path.rpartition("/")[2].lower()
    if _SPLITS[word] == "train" or folder.has_code or _FIXTURES.search(path):
        return False
    if _Name("", "train", "/") in training:
        return True
    has_training = any(not name.before and name.is_last for name in training)
    return folder.has_only_tables and (has_training or word not in _NEED_A_TRAINING_SPLIT)


def _is_split(path: str, name: _Name, training: set[_Name]) -> bool:
    if _FIXTURES.search(path):
        return False
    suffix = name_suffix(path.rpartition("/")[2])
    for other in training:
        # As dev_matched.tsv is to train.tsv, but not as test-results.txt is to train-times.txt.
        is_alike = name.after == other.after or (_is_of_a_table(suffix) and other.is_last)
        if name.before == other.before and is_alike:
            return True
    if _SHARD.search(path.rpartition("/")[2]):
        return True
    if name.word in _NEED_A_TRAINING_SPLIT or not name.is_last:
        return False
    if name.before and not name.before.endswith("."):  # as in blood-test.csv
        return suffix in (".jsonl", ".parquet")
    # Further down, validation.txt is more likely a page of a manual.
    return _is_of_a_table(suffix) or (suffix in _PLAIN and ("/" not in path or bool(name.before)))
