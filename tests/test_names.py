"""One name a thing: a reader who meets a type's name need not ask which one it is."""

import ast
import re
from collections import Counter

from tests.helpers import ROOT


def type_names(path):
    for node in ast.parse(path.read_text("utf-8")).body:
        if isinstance(node, ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            yield node.targets[0].id


def test_no_two_types_share_a_name():
    names = Counter(name for path in ROOT.glob("lm/**/*.py") for name in type_names(path))
    types = {name: count for name, count in names.items() if re.match("[A-Z][a-z]", name)}
    assert len(types) > 300
    assert [name for name, count in types.items() if count > 1] == []
